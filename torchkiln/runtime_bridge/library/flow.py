"""A C function as blocks of statements, which lets go of each buffer after its last use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Statement:
    """`uses` and `defines` are places among the call's values, which hold buffers."""

    text: str
    uses: frozenset[int] = frozenset()
    defines: frozenset[int] = frozenset()


@dataclass(eq=False)
class Block:
    """It goes on to the first successor whose condition holds, and the last has none.

    A block that is reached by a condition is reached from nowhere else. One without successors ends in `ending`.
    """

    statements: list[Statement] = field(default_factory=list)
    successors: list[tuple[str, Block]] = field(default_factory=list)
    ending: str = "return true;"
    fails: bool = False  # the runtime then lets go of everything


def _needed_on_entry(blocks: Sequence[Block]) -> dict[Block, set[int]]:
    needed: dict[Block, set[int]] = {block: set() for block in blocks}
    has_changed = True
    while has_changed:
        has_changed = False
        for block in reversed(blocks):
            live = set().union(*(needed[successor] for _, successor in block.successors))
            for statement in reversed(block.statements):
                live -= statement.defines
                live |= statement.uses
            has_changed |= live != needed[block]
            needed[block] = live
    return needed


def _drops(places: set[int] | frozenset[int]) -> list[str]:
    return [f"kiln_rt_drop(call, &v[{place}]);" for place in sorted(places)]


def _only_failure(block: Block) -> str | None:
    """The statement that ends the call, if that is all that follows."""
    while not block.statements and len(block.successors) == 1:
        block = block.successors[0][1]
    return block.ending if block.fails and not block.statements else None


def _reached(entry: Block) -> list[Block]:
    """The blocks in reverse postorder, in which a block tends to follow the one that jumps to it last."""
    order, seen, stack = [], {entry}, [(entry, iter(entry.successors))]
    while stack:
        _, successor = next(stack[-1][1], ("", None))
        if successor is None:
            order.append(stack.pop()[0])
        elif successor not in seen:
            seen.add(successor)
            stack.append((successor, iter(successor.successors)))
    return order[::-1]


def body(entry: Block) -> Iterator[str]:
    blocks = _reached(entry)
    needed = _needed_on_entry(blocks)
    unneeded: dict[Block, set[int]] = {}
    texts: dict[Block, list[str]] = {}
    for block in blocks:
        live = set().union(*(needed[successor] for _, successor in block.successors))
        if len(block.successors) > 1:
            unneeded |= {successor: live - needed[successor] for _, successor in block.successors}
        lines: list[str] = []
        for statement in reversed(block.statements):
            lines += [*_drops((statement.uses | statement.defines) - live), statement.text]
            live -= statement.defines
            live |= statement.uses
        texts[block] = [*_drops(unneeded.get(block, set())), *reversed(lines)]
    written = [block for block in blocks if block is entry or not _only_failure(block)]
    numbers, labelled = {block: number for number, block in enumerate(written)}, set()
    for block in written:
        for condition, successor in block.successors:
            jump = _only_failure(successor)
            if not jump and (condition or numbers[successor] != numbers[block] + 1):
                jump = f"goto block{numbers[successor]};"
                labelled.add(successor)
            if jump:
                texts[block].append(f"if ({condition}) {jump}" if condition else jump)
        if not block.successors:
            texts[block].append(block.ending)
    for block in written:
        if block in labelled:
            yield f"block{numbers[block]}:"
        yield from (f"  {line}" for line in texts[block])
