"""Finds the arguments on whose strides a graph's results depend. A call must then lay them out as the example was.

`as_strided` addresses memory. `contiguous`, `reshape` and their kin give a view or a copy as the layout allows, which
shows if one side is then changed and the other read.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from torchkiln.frontend import torch_internals
from torchkiln.frontend.tracing import strides
from torchkiln.frontend.tracing.graph import Location, leaves
from torchkiln.frontend.tracing.locations import is_own_file
from torchkiln.frontend.tracing.mutation import written_arguments

_VIEW_OR_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
_ALWAYS_DENSE = {"contiguous", "linear", "matmul", "mm", "bmm", "addmm", "embedding", "cdist"}


@dataclass(eq=False)
class _Memory:
    """Of tensors that share it whatever the layouts are."""

    sources: frozenset[int] = frozenset()  # the arguments whose layouts decide its own
    argument: int | None = None
    given: torch.Tensor | None = None  # an argument or a held tensor, which outlives the call
    family: list[_Memory] = field(default_factory=list)  # those that it may be the same as, the first one first
    doubts: dict[int, str] = field(default_factory=dict)  # what decides whether it is the first one, and where
    stale: dict[int, str] = field(default_factory=dict)  # what decides whether a write has reached it


class LayoutDependence:
    def __init__(self) -> None:
        self.causes: dict[int, str] = {}  # by position among the graph's inputs
        self.offsets: set[int] = set()  # those whose offset matters too
        self._memories: dict[int, tuple[torch.Tensor, _Memory]] = {}  # holding a tensor keeps its id its own
        self._operands: frozenset[int] = frozenset()  # those of the latest higher-order op, for its subgraphs' inputs

    def add_input(self, tensor: torch.Tensor, argument: int | None) -> None:
        sources = frozenset(() if argument is None else [argument])
        self._memories[id(tensor)] = tensor, _Memory(sources, argument, tensor)

    def add_like(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """`tensor` has memory of its own, whose layout follows from what `other`'s does."""
        self._memories[id(tensor)] = tensor, _Memory(self._of(other).sources)

    def enter(self, operands: Any) -> frozenset[int]:
        """Before a subgraph is traced on these. Returns the arguments that decide their layouts."""
        self.read(operands)
        self._operands = frozenset().union(*(self._of(tensor).sources for tensor in _tensors(operands)))
        return self._operands

    def _of(self, tensor: torch.Tensor) -> _Memory:
        return self._memories.setdefault(id(tensor), (tensor, _Memory(self._operands)))[1]

    def read(self, values: Any) -> None:
        for tensor in _tensors(values):
            self.causes |= self._of(tensor).stale

    def before(self, op: Any, args: Any, kwargs: Any, location: Location) -> None:
        if op is torch.ops.aten._assert_tensor_metadata.default:
            return
        self.read((args, kwargs))
        if not isinstance(op, torch_internals.OpOverload):
            self.enter(args)
            return
        if torch_internals.base_name(op).startswith("as_strided") and not _restrides(op, args, location):
            memory = self._of(args[0])
            first = (memory.family or [memory])[0]
            if first.given is not None and not strides.fills_its_memory(first.given):
                raise NotImplementedError("it addresses the storage of a tensor that has gaps or overlaps")
            self.causes |= dict.fromkeys(memory.sources, f"as_strided at {location}")
            if first.argument is not None and strides.given_offset(op, args, kwargs) is not None:
                self.causes[first.argument] = f"as_strided at {location}"
                self.offsets.add(first.argument)
        for written in map(self._of, _tensors(list(written_arguments(op, args, kwargs)))):
            for other in written.family:
                if other is not written:
                    other.stale |= written.doubts | other.doubts
                    self.causes |= other.stale if other.given is not None else {}

    def after(self, op: Any, args: Any, kwargs: Any, result: Any, location: Location) -> None:
        operands = _tensors((args, kwargs))
        is_op = isinstance(op, torch_internals.OpOverload)
        name = torch_internals.base_name(op) if is_op else ""
        asks_for_layout = name == "contiguous" or kwargs.get("memory_format") not in (None, torch.preserve_format)
        is_dense = asks_for_layout or name in _ALWAYS_DENSE or name.startswith("new_")
        for tensor in _tensors(result):
            if id(tensor) in self._memories and not asks_for_layout:
                continue
            if is_op and op.is_view and operands and (name != "to" or tensor.dtype == operands[0].dtype):
                memory = source = self._of(operands[0])
                if source.sources and (asks_for_layout or name in _VIEW_OR_COPY):
                    source.family = source.family or [source]
                    cause = f"a change in place after {name} at {location}"
                    doubts = source.doubts | dict.fromkeys(source.sources, cause)
                    memory = _Memory(frozenset() if is_dense else source.sources, family=source.family, doubts=doubts)
                    source.family.append(memory)
            else:
                ordered = [] if is_dense else [each for each in operands if each.dim() > 1]
                memory = _Memory(frozenset().union(*(self._of(each).sources for each in ordered)))
            self._memories[id(tensor)] = tensor, memory


def _restrides(op: Any, args: Any, location: Location) -> bool:
    """Libraries change the stride of an axis of size 1, to choose among eager's kernels."""
    if op is not torch.ops.aten.as_strided.default or len(args) > 3 or is_own_file(location.file):
        return False
    return strides.has_geometry(*args)


def _tensors(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, torch.Tensor)]
