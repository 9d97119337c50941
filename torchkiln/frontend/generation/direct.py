"""Traces a method once, where an ordinary export traces it twice.

torch.export and our own tracer each work out every op's symbolic shape, which is most of a deep model's export time.
Here torch.export sees only an outline, which gives the symbols and names the weights. The outline's graph then calls
the method itself, so the model's code runs under our tracer alone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.capture.exporting import with_forward
from torchkiln.frontend.capture.failures import needs_data
from torchkiln.frontend.capture.programs import FxProgramsBuilder
from torchkiln.frontend.capture.size_tests import SizeTests
from torchkiln.frontend.torch_internals import pytree
from torchkiln.frontend.tracing.locations import users_location
from torchkiln.frontend.tracing.tracer import current_recorder

Argument = tuple[Any, Any]  # an example, and its dynamic sizes


def add_method(
    programs: FxProgramsBuilder,
    method: Callable[..., Any],
    arguments: list[Argument],
    blank_result: Callable[..., Any] = lambda *_: None,
) -> None:
    """`method` takes the root module and tensors, or lists of them. It returns None, a tensor or a list of tensors.

    `blank_result` takes the same tensors, and makes a result of that form with one op for each tensor.
    """

    @functools.wraps(method)
    def outline(_: torch.nn.Module, *tensors: Any) -> Any:
        return blank_result(*tensors)

    examples, sizes = zip(*arguments, strict=True)
    nesting = pytree.tree_structure(examples)
    program = programs.export_program(outline, args=examples, dynamic_shapes=sizes, verify=False)
    module = with_forward(programs.root_module, method)
    names = [spec.target for spec in program.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT]
    # A module that has two paths must have its tensors swapped only once.
    places = {(module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]): name for name in names}

    def run(*tensors: torch.Tensor) -> Any:
        held = dict(zip(names, tensors, strict=False))
        held = {name: held[name] for name in places.values()}
        is_traced = isinstance(tensors[-1], torch_internals.FunctionalTensor)
        with _tracing(module) if is_traced else contextlib.nullcontext():
            given = nesting.unflatten(list(tensors[len(names) :]))
            return pytree.tree_leaves(torch.func.functional_call(module, held, given, tie_weights=False))

    graph = program.graph
    results = graph.output_node().all_input_nodes
    with graph.inserting_before(results[0] if results else graph.output_node()):
        call = graph.call_function(run, tuple(graph.find_nodes(op="placeholder")))
    for place, result in enumerate(results):
        result.target, result.args, result.kwargs = operator.getitem, (call, place), {}
    program.graph_module.recompile()


class _Locating(torch.overrides.TorchFunctionMode):
    """Gives each op its module and line, for profiles and errors."""

    def __init__(self) -> None:
        super().__init__()
        self.paths = [""]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        current_recorder().location = dataclasses.replace(users_location(), module_path=self.paths[-1])
        return func(*args, **kwargs or {})

    def enter(self, path: str, *_: Any) -> None:
        self.paths.append(path)

    def leave(self, *_: Any) -> None:
        self.paths.pop()


@contextlib.contextmanager
def _tracing(root: torch.nn.Module) -> Iterator[None]:
    locating = _Locating()
    with contextlib.ExitStack() as stack:
        for path, module in root.named_modules():
            stack.enter_context(module.register_forward_pre_hook(functools.partial(locating.enter, path)))
            stack.enter_context(module.register_forward_hook(locating.leave))
            stack.callback(vars(module).update, dict(vars(module)))  # It may keep a traced tensor in an attribute.
        stack.enter_context(SizeTests().watching())
        stack.enter_context(torch_internals.as_if_exporting())
        stack.enter_context(locating)
        try:
            yield
        except Exception as error:
            where, reason = current_recorder().location, str(error).strip().partition("\n")[0]
            if needs_data(error):
                reason = "its Python code branches on, or needs the value of, a tensor's data"
            raise ExportError(
                f"the model cannot be traced: {reason}\n  in {where.module_path}, at {where.file}:{where.line}"
            ) from error
