"""Turns the tensors that a model assigns, wherever it keeps them, into state of the graph."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend import torch_internals
from torchkiln.frontend.proof.sandbox import Sandbox, has_memory
from torchkiln.frontend.proof.snapshot import Place
from torchkiln.frontend.torch_internals import FakeTensor, pytree, storage_id
from torchkiln.frontend.tracing import markers, strides
from torchkiln.frontend.tracing.structure import ATTRIBUTES


class AttributeState:
    """torch.export traces buffers. For one trace, each tensor that is to be state becomes one."""

    def __init__(self, sandbox: Sandbox, kept: dict[str, torch.Tensor]) -> None:
        self._sandbox = sandbox
        self.kept = kept  # by place; the methods of one module share it
        self._made: dict[Place, Any] = {}  # state for places that start without a tensor, by its nesting
        self._assigned: dict[str, torch.Tensor] = {}  # in the latest trace, and not yet kept
        self._is_alias_assigned = False

    def holder(self, has_arguments: bool) -> torch.nn.Module:
        """Has the kept tensors as buffers, and lends its place's name to each other tensor."""
        holder = torch.nn.Module()
        if not has_arguments:  # torch.export misplaces the constants of a graph that has no input.
            holder.register_buffer("first input", torch.zeros(0), persistent=False)
        for name, tensor in (self._sandbox.before.tensors() | self.kept).items():
            if name in self.kept:
                holder.register_buffer(_attribute_name(name), tensor, persistent=False)
            elif not (isinstance(tensor, FakeTensor) or hasattr(holder, _attribute_name(name))):
                vars(holder)[_attribute_name(name)] = tensor
        return holder

    def traced(self, module: torch.nn.Module, call: Callable[[], Any]) -> Any:
        """Runs `call` within the trace of `module`, and then records its assignments."""
        outer, real = self._sandbox.now(), self._sandbox.before.tensors()
        fakes = {id(real[name]): x for name, x in outer.tensors().items() if name in real and x is not real[name]}
        # torch.export would take a parameter that is also held in a list for another tensor.
        aliases = {
            name: fakes[id(x)] for name, x in outer.tensors().items() if id(x) in fakes and name not in self.kept
        }
        try:
            for name, place in self._sandbox.before.places.items():
                if name in aliases or (name in self.kept and place not in self._made):
                    place.put(aliases[name] if name in aliases else self._buffer(module, name))
            for place, nest in self._made.items():
                place.put(pytree.tree_map(lambda name: self._buffer(module, name), nest))
            before = self._sandbox.now() if self.kept or aliases else outer
            result = call()
            old, new = before.tensors(), self._sandbox.now().tensors()
        finally:
            outer.restore()
        names = [name for name in old if new.get(name, old[name]) is not old[name] and _fits(new[name], old[name])]
        names = [name for name in names if not strides.is_same_view(old[name], new[name])]
        self._assigned = {
            name: real[name] for name in names if name in real and (name in aliases or old[name] is real[name])
        }
        self._is_alias_assigned = any(name in aliases for name in names)
        pairs = [(old[name], new[name]) for name in names if isinstance(old[name], FakeTensor) and name not in aliases]
        overwritten = {storage_id(target) for target, _ in pairs}

        def apart(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if storage_id(tensor) in overwritten else tensor

        if pairs:
            result = pytree.tree_map_only(torch.Tensor, apart, result)
        for target, value in [(target, apart(value)) for target, value in pairs]:
            markers.assign(target, value)
        return result

    def _buffer(self, module: torch.nn.Module, name: str) -> torch.Tensor:
        return torch_internals.buffer_of(module, ATTRIBUTES, _attribute_name(name))

    def keep_assigned(self, program: ExportedProgram, even_unread: bool) -> bool:
        """Whether the trace has found more state. A tensor that is assigned but never read needs no keeping."""
        read = {storage_id(tensor) for tensor in program.constants.values() if has_memory(tensor)}
        assigned = {name: tensor for name, tensor in self._assigned.items() if has_memory(tensor)}
        if not (
            even_unread or self._is_alias_assigned or any(storage_id(tensor) in read for tensor in assigned.values())
        ):
            return False
        users = Counter(storage_id(tensor) for tensor in self._sandbox.before.tensors().values() if has_memory(tensor))
        for name, tensor in assigned.items():
            is_alone = users[storage_id(tensor)] == 1 and strides.fills_its_memory(tensor) and not tensor.is_inference()
            self.kept[name] = tensor.detach() if is_alone else tensor.detach().clone()
        return bool(assigned)

    def guess_start(self, after: dict[str, Place]) -> bool:
        """Takes state that starts as None or a number to start as tensors of that value, for the proof to confirm."""
        count = len(self._made)
        for name, later in after.items():
            place = self._sandbox.before.places.get(name)
            start = 0 if place is None or place.value is None else place.value
            named, nesting = pytree.tree_flatten_with_path(later.value)
            if not (
                named and all(has_memory(leaf) for _, leaf in named) and isinstance(start, int | float | torch.Tensor)
            ):
                continue
            try:
                tensors = {name + pytree.keystr(path): torch.zeros_like(leaf).add_(start) for path, leaf in named}
            except RuntimeError:  # It does not broadcast.
                continue
            self.kept |= {key: tensor.detach() for key, tensor in tensors.items()}
            self._made[place or later] = nesting.unflatten(list(tensors))
        return len(self._made) > count


def _attribute_name(place: str) -> str:
    """A buffer's name cannot hold a dot, and is written into generated code."""
    return re.sub(r"[^\w\[\]'/]", lambda found: f"%{ord(found[0]):x}%", place.replace("/", "|").replace(".", "/"))


def _fits(new: torch.Tensor, old: torch.Tensor) -> bool:
    if new.dtype != old.dtype or new.dim() != old.dim() or {old.layout, new.layout} != {torch.strided}:
        return False
    return all(statically_known_true(a == b) for a, b in zip(new.shape, old.shape))
