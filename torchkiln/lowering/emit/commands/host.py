"""Emitting a function's steps as batches of commands, and deciding which allocation each buffer lies in."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence

from iree.compiler import ir

from torchkiln.lowering.emit.builder import make
from torchkiln.lowering.emit.commands.memory import Lifetime, Memory, Place, lay_out
from torchkiln.lowering.emit.commands.schedule import Copy, Schedule
from torchkiln.lowering.emit.commands.trimming import Needs
from torchkiln.lowering.emit.commands.writer import CommandWriter, resource_type
from torchkiln.lowering.ir.steps import Buffer, Control, Steps, Verify


class CommandHost(CommandWriter):
    """`known` also has each buffer's Place."""

    def __init__(self, needs: Needs, places: Mapping[Buffer, Place], is_initializer: bool = False) -> None:
        super().__init__(needs, is_initializer)
        self._owners: dict[Buffer, Buffer] = {}
        self.known.update(places)

    def run(self, block: Steps, exported: int = 0) -> list[Place]:
        """Where its results lie. The first `exported` go to the caller, and each other has an allocation to itself."""
        schedule = Schedule(block, self._needs, self._owners)
        results = list(map(schedule.owner, block.results))
        lifetimes: dict[Buffer, Lifetime] = dict.fromkeys(results[exported:], "variable")
        from_branches = {each for step in block.steps if isinstance(step, Control) for each in step.writes}
        copies: dict[Buffer, Copy] = {}
        for at, result in enumerate(results[:exported]):
            lifetime = self.known[result].memory.lifetime if result in self.known else lifetimes.get(result)
            if result in from_branches or lifetime not in (None, "external"):
                results[at] = copies.setdefault(result, Copy.of(self._needs.buffer(block.results[at]))).target
            lifetimes[results[at]] = "external"
        self._run_steps(block, schedule, lifetimes, ending=list(copies.values()))
        return [self._place(each, at < exported) for at, each in enumerate(results)]

    def _run_steps(
        self,
        block: Steps,
        schedule: Schedule,
        lifetimes: dict[Buffer, Lifetime],
        ending: Sequence[Copy] = (),
        tested: Sequence[Buffer] = (),
    ) -> None:
        """A buffer without a lifetime is scratch. Afterwards, the host can read those that are `tested`."""
        carried = (each for step in block.steps if isinstance(step, Control) for each in step.overwrites)
        lifetimes.update(dict.fromkeys(map(schedule.owner, carried), "variable"))
        read = dict.fromkeys([*self._needs.of_host_within(block), *map(self._needs.buffer, tested)])
        parts = list(schedule.parts([buffer for buffer in read if ("read", buffer) not in self.known], ending))
        last_part = {
            schedule.owner(buffer): number
            for number, part in enumerate(parts)
            for step in (part if isinstance(part, list) else [part])
            for buffer in (*step.reads, *step.writes)
        }
        for number, part in enumerate(parts):
            if isinstance(part, Verify):
                self.check(part)
            elif isinstance(part, Control):
                self._control(part, schedule)
            else:
                needed = schedule.times_needed(waves := schedule.waves(part))
                lifetimes.update(
                    (each.target, "staging") for each in part if isinstance(each, Copy) and each.is_for_host
                )
                self._give_places(needed, lifetimes, lasting={each for each in needed if last_part[each] > number})
                self.execute(waves, lambda buffer: self.known[schedule.owner(buffer)])

    def _place(self, buffer: Buffer, is_exported: bool = False) -> Place:
        """No command may have touched it: it is blank, or has no elements."""
        if buffer not in self.known or 0 in buffer.dims:
            return Place(Memory("external" if is_exported else "variable", buffer.bytes))
        return self.known[buffer]

    def _give_places(
        self, needed: Mapping[Buffer, range], lifetimes: Mapping[Buffer, Lifetime], lasting: Collection[Buffer]
    ) -> None:
        """To the buffers of one batch. Scratch that ends with it lies apart, so that its memory is soon free again."""
        groups: dict[tuple[Lifetime, bool], dict[Buffer, range]] = collections.defaultdict(dict)
        for buffer in (buffer for buffer in needed if buffer not in self.known):
            lifetime = lifetimes.get(buffer, "transient")
            if lifetime == "variable":
                self.known[buffer] = Place(Memory(lifetime, buffer.bytes))
            else:
                takes_turns = lifetime == "transient" and buffer not in lasting
                groups[lifetime, takes_turns][buffer] = needed[buffer] if takes_turns else range(1)
        for (lifetime, _), members in groups.items():
            self.known.update(lay_out(lifetime, members))

    def _define(self, buffers: Sequence[Buffer], resources: Sequence[ir.Value]) -> None:
        for buffer, resource in zip(buffers, resources):
            self.known[buffer] = Place(memory := Memory("variable", buffer.bytes))
            self.known[memory] = resource

    def _yield_results(self, block: Steps) -> None:
        make("scf.yield", [self.resource(place.memory) for place in self.run(block)])

    def _control(self, step: Control, schedule: Schedule) -> None:
        types = [resource_type("variable")] * len(step.outputs)
        if step.is_loop:
            test, body = step.blocks
            initial = [self.resource(self._place(schedule.owner(each)).memory) for each in step.operands]
            made = make("scf.while", initial, types, 2)
            before, after = (region.blocks.append(*types) for region in made.regions)
            with self.scope(before):
                self._define(test.arguments, list(before.arguments))
                self._run_steps(test, Schedule(test, self._needs, self._owners), {}, tested=test.results)
                make("scf.condition", [self(test.results[0].stored(0).ne(0)).ir, *before.arguments])
            with self.scope(after):
                self._define(body.arguments, list(after.arguments))
                self._yield_results(body)
        else:
            made = make("scf.if", [self(step.operands[0].stored(0).ne(0)).ir], types, 2)
            for region, block in zip(made.regions, step.blocks, strict=True):
                with self.scope(region.blocks.append()):
                    self._yield_results(block)
        self._define(step.outputs, list(made.results))
