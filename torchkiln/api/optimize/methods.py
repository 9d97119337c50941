"""A method of a stand-in, which finds or compiles a program for each call."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from torchkiln.api.optimize.calls import Call, overwrite
from torchkiln.api.optimize.replacement import Replacement
from torchkiln.api.optimize.source import COMPILING, Source
from torchkiln.api.optimize.tracing import accepts, export_call
from torchkiln.errors import ExportError
from torchkiln.runtime_bridge import trees
from torchkiln.runtime_bridge.module import LoadedModule

_MANY_PROGRAMS = 8
_REMEMBERED_SHAPES = 4096


class Program:
    """A loaded export. State that it changes goes back to the module, where other programs and the user see it."""

    def __init__(self, loaded: LoadedModule, module: torch.nn.Module) -> None:
        self._loaded, self._method = loaded, loaded["main"]
        self._signature = self._method.signature
        self._verdicts: dict[tuple[torch.Size, ...], bool] = {}
        entries = loaded.artifact.metadata.signature.state
        self._draws = any(entry.role == "generator" for entry in entries)
        names = [entry.spec.name for entry in entries if entry.role != "generator"]
        held = dict(module.named_parameters("model", remove_duplicate=False))
        held.update(module.named_buffers("model", remove_duplicate=False))
        self.state = {name: held[name] for name in names if name in held}
        self.private_state = [name.removeprefix("model.") for name in names if name not in held]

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
        if kept := [name for program in earlier for name in program.private_state]:
            raise ExportError(
                f"{title} keeps state in {kept[0]}, and these arguments need another program, which would not share "
                "it. Hold that state in a buffer (register_buffer)"
            )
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
        program = Program(loaded, self.module)
        self.source.programs.setdefault(key, []).append(program)
        return program
