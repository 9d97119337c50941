"""Cuts a block into batches of commands, between which the host reads values, and a batch into waves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchkiln.lowering.emit.commands.trimming import Needs
from torchkiln.lowering.ir.steps import Blank, Buffer, Control, Dispatch, Step, Steps, Verify
from torchkiln.lowering.ir.tensor import Tensor


@dataclass(eq=False)
class Copy(Step):
    source: Buffer
    target: Buffer
    is_for_host: bool = False

    @staticmethod
    def of(source: Buffer, is_for_host: bool = False) -> Copy:
        return Copy(source, Buffer(source.dims, source.dtype), is_for_host)

    @property
    def reads(self) -> Sequence[Buffer]:
        return [self.source]

    @property
    def writes(self) -> Sequence[Buffer]:
        return [self.target]


Command = Dispatch | Copy
Batch = list[Command]


def _made_in(block: Steps) -> Iterator[Tensor]:
    for step in block.steps:
        yield from step.writes
        for inner in step.inner_blocks():
            yield from (*inner.arguments, *_made_in(inner))


class Schedule:
    def __init__(self, block: Steps, needs: Needs, owners: dict[Buffer, Buffer]) -> None:
        """It adds its own to the `owners` of the blocks around it."""
        self._block, self._needs, self._owners = block, needs, owners
        for step in block.steps:
            for new, old in step.routine.outputs.items() if isinstance(step, Dispatch) else ():
                if old is not None:
                    self._owners[needs.buffer(new)] = self.owner(old)

    def owner(self, tensor: Tensor) -> Buffer:
        """The first buffer that had its memory."""
        buffer = self._needs.buffer(tensor)
        return self._owners.get(buffer, buffer)

    def parts(self, wanted: Sequence[Buffer], ending: Sequence[Copy]) -> Iterator[Batch | Verify | Control]:
        """The host reads the buffers in `wanted`. Each is copied for it at once, before anything can overwrite it."""
        made, is_wanted = set(_made_in(self._block)), set(wanted)
        batch: Batch = [Copy.of(buffer, is_for_host=True) for buffer in wanted if buffer not in made]
        on_their_way = is_wanted.difference(made)
        for step in [*self._block.steps, *ending]:
            if batch and (isinstance(step, Control) or not on_their_way.isdisjoint(self._needs.of_host(step))):
                yield batch
                batch, on_their_way = [], set()
            if isinstance(step, Dispatch | Copy):
                batch.append(step)
            elif isinstance(step, Verify | Control):
                yield step
            else:
                assert isinstance(step, Blank)
            for buffer in filter(is_wanted.__contains__, map(self._needs.buffer, step.writes)):
                batch.append(Copy.of(buffer, is_for_host=True))
                on_their_way.add(buffer)
        if batch:
            yield batch

    def waves(self, batch: Batch) -> list[Batch]:
        """Neighbours that do not depend on each other run at the same time."""
        waves, read, written = list[Batch](), set[Buffer](), set[Buffer]()
        for command in reversed(batch):
            reads, writes = (set(map(self.owner, each)) for each in (command.reads, command.writes))
            if not waves or writes & read or not written.isdisjoint(reads | writes):
                waves.append([])
                read, written = set(), set()
            waves[-1].insert(0, command)
            read |= reads
            written |= writes
        return waves[::-1]

    def times_needed(self, waves: Sequence[Batch]) -> dict[Buffer, range]:
        """From the first wave that touches each buffer's memory to the last."""
        needed: dict[Buffer, range] = {}
        for time, wave in enumerate(waves):
            for buffer in (self.owner(each) for command in wave for each in (*command.reads, *command.writes)):
                needed[buffer] = range(needed[buffer].start if buffer in needed else time, time + 1)
        return needed
