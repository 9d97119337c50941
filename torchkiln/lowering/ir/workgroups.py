"""Sharing a routine's positions among however many workers the runtime has.

The work goes out in rounds, each a quarter of the one before and cut into an equal run of positions for each worker.
The last takes what is left over. Long runs keep prefetching useful, and the short last ones let all workers reach
the barrier together.
"""

from __future__ import annotations

from collections.abc import Sequence

from torchkiln.lowering.ir.index import Size, Symbol, clamp, estimate, larger, product, unflatten
from torchkiln.lowering.ir.rewrite import symbols_in, walk
from torchkiln.lowering.ir.routine import Action, Routine, Statement
from torchkiln.lowering.ir.scalar import Scalar, scalar, where

WORKERS = Symbol(typical=4)

_WORTH_A_WORKER = 6000  # cycles
_SHORTEST_RUN = 8000  # cycles
_MOST_ROUNDS = 5  # from 8 workgroups a worker, IREE hands them out 8 at a time


def depends_on_a_call(symbol: Symbol) -> bool:
    """Whether it is more than a function of the number of workers."""
    if symbol.formula is None:
        return symbol is not WORKERS
    return any(map(depends_on_a_call, symbols_in([scalar(symbol.formula)])))


def work_of(values: Sequence[Scalar]) -> int:
    """Roughly the operations that one evaluation takes."""
    nodes = list(walk(values))
    loops = (
        estimate(product(node.sizes)) * sum(not inner.variables.isdisjoint(node.binds) for inner in walk(node.args))
        for node in nodes
        if node.binds
    )
    return len(nodes) + sum(map(abs, loops))


def routine_cycles(routine: Routine) -> Size:
    """A rough time for scalar code."""

    def cycles(body: Sequence[Statement]) -> int:
        time = 0
        for statement in body:
            turns = estimate(statement.values[0].as_index()) if statement.kind is Action.LOOP else 1
            inner = sum(map(cycles, statement.bodies)) * (16 if statement.kind is Action.WHILE else max(turns, 1))
            time += work_of(statement.values) + inner
        return time

    return product(routine.shape) * min(cycles(routine.body), 1 << 24)


def pieces_of(source: Routine, cycles: Size) -> Size:
    """Among how many workers it could be shared."""
    return clamp(cycles // _WORTH_A_WORKER, 1, larger(product(source.shape), 1))


def in_workgroups(source: Routine, cycles: Size) -> Routine:
    """`source`, which takes about `cycles` in all, with a position for each workgroup."""
    count = product(source.shape)
    useful = 1 if count == 1 else cycles // _WORTH_A_WORKER
    workers = 1 if isinstance(useful, int) and useful < 2 else clamp(WORKERS.index, 1, 1 << 10)
    if workers != 1:
        workers = clamp(useful, 1, workers)
    rounds = 1
    while workers != 1 and rounds < _MOST_ROUNDS and estimate(cycles) >> 2 * rounds > _SHORTEST_RUN:
        rounds += 1
    routine = Routine([rounds, workers])
    (turn, worker), workers = routine.position, routine.shape[1]
    share = left = count
    if rounds > 1:
        each = routine.index((scalar(count // workers) >> scalar(2 * turn)).as_index())
        left = routine.index(each * workers + count % workers)
        share = routine.index(where(turn < rounds - 1, (each - each // 4) * workers, left).as_index())
    first = routine.index(share * worker // workers)
    with routine.loop(share * (worker + 1) // workers - first) as step:
        for axis, index in zip(
            source.axes, unflatten(routine.index(count - left + first + step), source.shape), strict=True
        ):
            routine.let(axis, index)
        routine.let(source.turn, step)
        for statement in source.body:
            routine.add(statement)
    routine.outputs, routine.origin = source.outputs, source.origin
    return routine
