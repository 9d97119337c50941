"""How graphs are compiled, and whom to tell."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from torchkiln.errors import ExportError, UnsupportedError


@dataclasses.dataclass(frozen=True)
class Settings:
    options: dict[str, Any]  # keywords of `ExportOutput.compile`
    threads: int | None
    freeze: bool  # A graph that needs no gradient packs its weights when it is loaded, and again when they change.
    # Surrounds each compile. It is given the reason, if that is not the graph's first call.
    compiling: Callable[[str | None], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # Gives what to call in place of a graph that the compiler has refused. Without it, the refusal is raised.
    substitute: Callable[[GraphModule, ExportError | UnsupportedError], Callable[..., Any]] | None = None
    # By key, so that equal graphs are compiled and loaded once.
    programs: dict[str, Any] = dataclasses.field(default_factory=dict)
