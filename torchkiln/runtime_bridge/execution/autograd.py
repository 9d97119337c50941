"""An artifact has no backward pass. A gradient that would have to pass through one raises, and is never left out."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from torchkiln.common.signature import Method
from torchkiln.errors import ExecutionError


def refusing_backward(method: Method, inputs: Sequence[Any], results: list[Any]) -> list[Any]:
    """The same tensors, tied in autograd's graph to the inputs that require a gradient."""
    if not results or not sys.modules["torch"].is_grad_enabled():
        return results
    wanted = {spec.name: x for spec, x in zip(method.inputs, inputs) if getattr(x, "requires_grad", False)}
    return list(_function().apply(next(iter(wanted)), lambda: tuple(results), *wanted.values()))


@functools.cache
def _function() -> Any:
    base: Any = sys.modules["torch"].autograd.Function

    class CompiledCall(base):
        @staticmethod
        def forward(context: Any, name: str, results: Any, *_inputs: Any) -> Any:
            context.argument_name = name
            return results()

        @staticmethod
        def backward(context: Any, *_gradients: Any) -> Any:
            raise ExecutionError(
                f"a gradient cannot pass through a compiled artifact, to its argument {context.argument_name}. Detach "
                "that argument if it needs none from here, or use torchkiln.optimize, which compiles a backward pass"
            )

    return CompiledCall
