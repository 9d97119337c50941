"""Drops the dispatches whose results nothing needs, or that repeat an earlier one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from torchkiln.lowering.emit.commands.kernels import Kernels
from torchkiln.lowering.ir.index import Size, Symbol, atoms_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import walk
from torchkiln.lowering.ir.scalar import Scalar, scalar
from torchkiln.lowering.ir.steps import Buffer, Control, Dispatch, Step, Steps, Verify
from torchkiln.lowering.ir.tensor import Tensor


class Needs:
    """What the steps of one function read. Where a dispatch was dropped, `same` gives the buffers of its equal."""

    def __init__(self, kernels: Kernels, same: dict[Tensor, Buffer], addressed: Callable[[Scalar], Scalar]) -> None:
        self.kernels, self._same, self.addressed = kernels, same, addressed
        self._behind_size = functools.cache(lambda size: self.behind([scalar(size)]))
        self.of_host = functools.cache(self._of_host)

    def buffer(self, tensor: Tensor) -> Buffer:
        assert isinstance(tensor, Buffer)
        return self._same.get(tensor, tensor)

    def behind(self, values: Iterable[Scalar]) -> list[Buffer]:
        """The buffers that the host reads in order to work these out."""
        found = []
        for value in walk(values, lambda value: [] if value.op is Opcode.LOAD else value.below):
            if isinstance(value.detail, Tensor):
                is_stored = isinstance(value.detail, Buffer)
                found += [self.buffer(value.detail)] if is_stored else self.behind([self.addressed(value)])
                continue
            for symbol in (atom for size in value.sizes for atom in atoms_of(size) if isinstance(atom, Symbol)):
                if isinstance(symbol.read_from, Tensor):
                    found += self.behind([Tensor._element(symbol.read_from, ())])
                elif symbol.formula is not None:
                    found += self._behind_size(symbol.formula)
        return list(dict.fromkeys(found))

    def behind_sizes(self, tensors: Iterable[Tensor], others: Sequence[Size] = ()) -> list[Buffer]:
        sizes = [*others, *(size for tensor in tensors for size in self.buffer(tensor).room)]
        return [buffer for size in sizes if not isinstance(size, int) for buffer in self._behind_size(size)]

    def _of_host(self, step: Step) -> list[Buffer]:
        """The single values that the host needs before it can start the step. A branch's blocks need more."""
        if isinstance(step, Verify):
            return self.behind([step.code])
        if isinstance(step, Control):
            return self.behind_sizes(step.operands) if step.is_loop else [self.buffer(step.operands[0])]
        if isinstance(step, Dispatch):
            sizes = [*step.routine.shape, *(symbol.index for symbol in self.kernels.of(step)[1].symbols)]
            return self.behind_sizes([*step.reads, *step.writes], sizes)
        return self.behind_sizes(step.writes)

    def of_host_within(self, block: Steps) -> Iterator[Buffer]:
        for step in block.steps:
            yield from self.of_host(step)
            for inner in step.inner_blocks():
                yield from self.of_host_within(inner)
        yield from self.behind_sizes(block.results)

    def of_step(self, step: Step) -> list[Buffer]:
        """All that it reads, on the workers or on the host."""
        within = (buffer for block in step.inner_blocks() for buffer in self.of_host_within(block))
        return [*map(self.buffer, step.reads), *self.of_host(step), *within]

    def merge_equal(self, block: Steps) -> None:
        """One that has no mark makes results that nothing changes later."""
        firsts, kept = dict[Hashable, Dispatch](), []
        for step in block.steps:
            if isinstance(step, Dispatch):
                step.waits_for = ()  # Commands run in order.
            if isinstance(step, Dispatch) and step.mark is None and not step.overwrites:
                name, interface = self.kernels.of(step)
                sizes = *interface.symbols, step.routine.shape, *(self.buffer(each).dims for each in step.writes)
                first = firsts.setdefault((name, *map(self.buffer, interface.inputs), *sizes), step)
                if first is not step:
                    self._same.update(zip(step.writes, map(self.buffer, first.writes), strict=True))
                    continue
            for inner in step.inner_blocks():
                self.merge_equal(inner)
            kept.append(step)
        block.steps = kept

    def drop_unneeded(self, block: Steps) -> dict[Buffer, None]:
        """Returns all buffers that the block still reads."""
        needed, kept = dict.fromkeys([*map(self.buffer, block.results), *self.behind_sizes(block.results)]), []
        for step in reversed(block.steps):
            for inner in step.inner_blocks():
                self.drop_unneeded(inner)
            if isinstance(step, Verify | Control) or any(each in needed for each in step.writes):
                needed.update(dict.fromkeys(self.of_step(step)))
                kept.append(step)
        block.steps = kept[::-1]
        return needed
