"""A method of a stand-in, which finds or compiles a program for each call."""

from __future__ import annotations

import ast
import re
import types
import warnings
from typing import Any

import torch

from torchkiln.api.optimize.calls import Call, overwrite
from torchkiln.api.optimize.replacement import Replacement
from torchkiln.api.optimize.source import COMPILING, Source
from torchkiln.api.optimize.tracing import accepts, export_call
from torchkiln.common.arrays import dtype_name
from torchkiln.common.signature import StateEntry
from torchkiln.errors import ExportError
from torchkiln.runtime_bridge import trees
from torchkiln.runtime_bridge.module import LoadedModule

_MANY_PROGRAMS = 8
_REMEMBERED_SHAPES = 4096
_STEP = re.compile(r"([^.\[\]]+)|\[([^\]]+)\]")


def _holder(entry: StateEntry, module: torch.nn.Module, source: Source) -> torch.Tensor:
    """The module's own tensor for state that is named by its place, such as `model.carried[0]`."""
    name = entry.spec.name
    found: Any = types.SimpleNamespace(model=module)
    try:
        for attribute, key in _STEP.findall(name):
            found = found[ast.literal_eval(key)] if key else getattr(found, attribute)
    except (AttributeError, LookupError, TypeError, ValueError, SyntaxError):
        found = None
    fits = torch.is_tensor(found) and (found.shape, dtype_name(found)) == (entry.spec.shape, entry.spec.dtype)
    # Where eager assigns an attribute, writing in place would also change whatever shares its memory.
    if not fits or (entry.role == "transient" and not entry.aliases and source.is_shared(found)):
        raise ExportError(
            f"{type(module).__name__} keeps state between calls in {name.removeprefix('model.')}. For optimize, that "
            "must be a tensor of the model's own from the start, of its final shape and with memory of its own, such "
            "as a buffer (register_buffer)"
        )
    return found


class Program:
    """A loaded export. State that it changes goes back to the module, where other programs and the user see it."""

    def __init__(self, loaded: LoadedModule, module: torch.nn.Module, source: Source) -> None:
        self._loaded, self._method = loaded, loaded["main"]
        self._signature = self._method.signature
        self._verdicts: dict[tuple[torch.Size, ...], bool] = {}
        entries = loaded.artifact.metadata.signature.state
        self._draws = any(entry.role == "generator" for entry in entries)
        self.state = {entry.spec.name: _holder(entry, module, source) for entry in entries if entry.role != "generator"}

    def accepts(self, call: Call) -> bool:
        shapes = tuple(tensor.shape for tensor in call.tensors.values())
        if (verdict := self._verdicts.get(shapes)) is None:
            if len(self._verdicts) >= _REMEMBERED_SHAPES:
                self._verdicts.clear()
            verdict = self._verdicts[shapes] = accepts(self._signature, call)
        return verdict

    def __call__(self, call: Call) -> Any:
        if self._draws:
            self._loaded.manual_seed(int(torch.randint(2**62, ())))  # so that torch.manual_seed repeats a run
        if self.state:
            self._loaded.load_state_dict(self.state, strict=False)
        result, changed = trees.unflatten(self._signature.result, self._method.call_flat(list(call.tensors.values())))
        if self.state:
            values = self._loaded.state_dict(everything=True)
            for name, tensor in self.state.items():
                tensor.detach().copy_(values[name])
        for key, value in changed:
            overwrite(call.arguments[key], value)
        return result


class CompiledMethod(Replacement):
    def __init__(self, source: Source, module: torch.nn.Module, name: str) -> None:
        super().__init__(module, name)
        self.source = source
        self._counts: dict[str, int] = {}
        self._varying: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        source, call = self.source, Call(args, kwargs, self._varying)
        source.refresh()
        if (program := self._find(call)) is None:
            with COMPILING:
                self._varying |= {name for name, n in call.counts.items() if self._counts.setdefault(name, n) != n}
                call = Call(args, kwargs, self._varying)
                program = self._find(call) or self._compile(call)
        if not program.state:
            return program(call)
        with COMPILING:
            result = program(call)
            source.accept_state(program.state.values())
        return result

    def _key(self, call: Call) -> tuple[Any, ...]:
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return self, call.layout, autocast, torch.get_default_dtype()

    def _find(self, call: Call) -> Program | None:
        return next((each for each in self.source.programs.get(self._key(call), ()) if each.accepts(call)), None)

    def _compile(self, call: Call) -> Program:
        key, title = self._key(call), f"{type(self.module).__name__}.{self.__name__}"
        earlier = [program for each, found in self.source.programs.items() if each[0] is self for program in found]
        if len(earlier) == _MANY_PROGRAMS:
            warnings.warn(
                f"{title} has been compiled {len(earlier)} times, and is compiled again. A Python float or string is "
                "compiled in, so pass a number that changes as a tensor; or else the model needs fixed sizes",
                stacklevel=5,
            )
        loaded = self.source.load(
            self.module,
            self.__name__,
            key[1:],
            lambda artifact: accepts(artifact.metadata.signature.methods[0], call),
            lambda module: export_call(module, self.__name__, call),
        )
        program = Program(loaded, self.module, self.source)
        self.source.programs.setdefault(key, []).append(program)
        return program
