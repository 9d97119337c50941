"""Storing an expression by the simplest op that computes it: none, a fill, a transpose, a broadcast or a generic."""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.lowering.ir import tensor_steps
from torchkiln.lowering.ir.index import Size, Var, product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import loads_in, replace_all
from torchkiln.lowering.ir.scalar import Scalar, identity, reduction, scalar
from torchkiln.lowering.ir.tensor import Tensor, tensor_of
from torchkiln.lowering.passes.planning import Planner
from torchkiln.lowering.passes.portable.nests import Nest
from torchkiln.lowering.passes.portable.operands import as_input, computed_everywhere, is_window, loops_of
from torchkiln.lowering.passes.portable.tensors import Tensors


def extents(axes: Sequence[Var]) -> list[Size]:
    return [axis.extent for axis in axes]


def is_plain_reduction(value: Scalar) -> bool:
    """Whether `value` is a reduction whose loops have lengths that the host knows."""
    is_even = value.op is Opcode.REDUCE and [*value.sizes] == extents(value.loops)
    return is_even and not loads_in(map(scalar, value.sizes))


class Expressions(Tensors):
    """The expressions that it is given read only row-major tensors."""

    def __init__(self, planner: Planner) -> None:
        super().__init__(planner)
        self._from_positions: set[Tensor] = set()  # buffers that follow from no input

    def anywhere(self, axes: Sequence[Var], value: Scalar) -> Scalar:
        """Stores `value` in the layout that costs least, and gives the load that reads it back."""
        nest, kind = self._nest(axes, value)
        nest.follow_memory()
        return self._stored(nest, kind).stored(*nest.position([[axis] for axis in nest.groups[0]]))

    def arranged(self, groups: Sequence[Sequence[Var]], value: Scalar) -> Tensor:
        """Stores `value` in a tensor that has an axis for each of `groups`."""
        stored = self._stored(*self._nest([axis for group in groups for axis in group], value))
        return self.reshape(stored, [product(extents(group)) for group in groups])

    def _nest(self, axes: Sequence[Var], value: Scalar) -> tuple[Nest, Opcode | None]:
        """The result's loops and the reduced ones, and how those combine. Inner reductions get ops of their own."""
        if is_plain_reduction(value):
            return Nest([axes, value.loops], value.args[0]), value.combiner
        inner = {
            part: self.anywhere([axis for axis in axes if axis in part.variables], part)
            for part in computed_everywhere(value)
            if is_plain_reduction(part)
        }
        return Nest([axes, []], replace_all(value, inner) if inner else value), None

    def _stored(self, nest: Nest, kind: Opcode | None) -> Tensor:
        (axes, reduced), value = nest.groups, nest.value
        if kind is None and value.op is Opcode.CONST:
            result = self.fill(extents(axes), value)
            self._from_positions.add(self.buffer(result))
            return result
        loads = [part for part in computed_everywhere(value) if part.op is Opcode.LOAD]
        inputs = {load: found for load in loads if (found := as_input(self, load, nest.loops)) is not None}
        if kind is None and value in inputs:
            return self._rearranged(axes, inputs[value])
        if kind is None and value.op is Opcode.LOAD and is_window(value, axes):
            return self._generic(axes, [], None, value, [value])
        real = [found for load, found in inputs.items() if not self._reads_no_input(load)]
        if kind and not all(any(axis in load.variables for load in real) for axis in reduced):
            # Only an input can give a reduction its length, and IREE's vectorizer miscompiles one that reads none.
            whole = reduction(kind, reduced, extents(reduced), value)
            return self._stored(Nest([axes, []], whole), None)
        from_positions = all(map(self._reads_no_input, loads_in([value])))
        result = self._generic(axes, reduced, kind, replace_all(value, inputs), list(dict.fromkeys(inputs.values())))
        if from_positions:
            self._from_positions.add(self.buffer(result))
        return result

    def _reads_no_input(self, load: Scalar) -> bool:
        return self.buffer(self.before_reshape(tensor_of(load))) in self._from_positions

    def _generic(
        self, axes: Sequence[Var], reduced: Sequence[Var], kind: Opcode | None, value: Scalar, mapped: Sequence[Scalar]
    ) -> Tensor:
        sources = {tensor: self.buffer(tensor) for tensor in map(tensor_of, loads_in([value]))}
        start = [self.fill(extents(axes), identity(kind, value.dtype))] if kind else []
        settings = axes, reduced, kind, value, sources, mapped
        return self.add(tensor_steps.Generic, extents(axes), value.dtype, [*sources, *start], *settings)

    def _rearranged(self, axes: Sequence[Var], load: Scalar) -> Tensor:
        """`load` follows its loops from end to end."""
        given = [loop for loop in loops_of(load) or () if loop]
        wanted = [axis for axis in axes if axis in given]
        source = tensor_of(load)
        if given != wanted:
            source = self.transpose(self.reshape(source, extents(given)), [given.index(axis) for axis in wanted])
        added = [place for place, axis in enumerate(axes) if axis not in given]
        if all(axes[place].extent == 1 for place in added):
            return self.reshape(source, extents(axes))
        source = self.reshape(source, extents(wanted))
        return self.add(tensor_steps.Broadcast, extents(axes), source.dtype, [source], added)
