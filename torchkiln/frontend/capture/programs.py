"""Several methods over one module, which share its weights and state."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln.common.files import replacing
from torchkiln.errors import ExportError
from torchkiln.frontend.capture.entry import Entry
from torchkiln.frontend.capture.exporting import Siblings, capture_program
from torchkiln.frontend.proof.differences import is_equal
from torchkiln.frontend.tracing.structure import users_name

_INDEX_VERSION = 1


class FxPrograms:
    """Exported methods by name. Those that name the same parameter or buffer share it."""

    def __init__(self) -> None:
        self.programs: dict[str, ExportedProgram] = {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an index to `path`, and one .pt2 file for each method beside it."""
        index = Path(path)
        files = {name: f"{index.stem}.{number}.pt2" for number, name in enumerate(self.programs)}
        for name, file in files.items():
            with replacing(index.with_name(file)) as temporary, open(temporary, "wb") as stream:
                torch.export.save(self.programs[name], stream)
        with replacing(index) as temporary:
            temporary.write_text(json.dumps({"version": _INDEX_VERSION, "programs": files}))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> FxPrograms:
        try:
            index = json.loads(Path(path).read_text())
            files = index["programs"] if index["version"] == _INDEX_VERSION else None
        except (ValueError, KeyError, TypeError):
            files = None
        if files is None:
            raise ExportError(f"{path} was not written by this version's FxPrograms.save")
        loaded = FxPrograms()
        shared: dict[str, Any] = {}
        for name, file in files.items():
            program = loaded.programs[name] = torch.export.load(Path(path).with_name(file))
            members = {*program.graph_signature.parameters, *program.graph_signature.buffers}
            for tensors in (program.state_dict, program.constants):
                for target, tensor in tensors.items():
                    first = shared.setdefault(users_name(target), tensor)
                    # Constants of different methods may have the same name by chance.
                    if target in members or (first.dtype == tensor.dtype and is_equal(first, tensor)):
                        tensors[target] = first
        return loaded


class FxProgramsBuilder(FxPrograms):
    """Collects entry points for `aot.export`. Each is a function whose first parameter is `root_module`."""

    def __init__(self, root_module: torch.nn.Module) -> None:
        if not isinstance(root_module, torch.nn.Module):
            raise ExportError(f"FxProgramsBuilder needs an nn.Module, got {type(root_module).__name__}")
        super().__init__()
        self.root_module = root_module
        self._siblings = Siblings()

    def export_program(
        self,
        f: Callable[..., Any] | None = None,
        *,
        args: Any = None,
        kwargs: Any = None,
        dynamic_shapes: Any = None,
        strict: bool = False,
        name: str | None = None,
        verify: bool = True,
        arg_device: Any = None,
    ) -> Any:
        """A decorator that exports `f` at once, and returns its ExportedProgram."""
        if f is None:
            options = {"dynamic_shapes": dynamic_shapes, "strict": strict, "name": name, "arg_device": arg_device}
            return functools.partial(self.export_program, args=args, kwargs=kwargs, verify=verify, **options)
        name = name or f.__name__
        if name in self.programs:
            raise ExportError(f"a method named {name!r} has already been exported")
        if arg_device:
            raise ExportError("arg_device is not supported: every argument is on the CPU")
        self.programs[name] = capture_program(
            Entry.method(self.root_module, f),
            args,
            kwargs,
            dynamic_shapes,
            strict,
            verify=verify,
            siblings=self._siblings,
        )
        return self.programs[name]
