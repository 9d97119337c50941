"""Finding and making ops in the compiler process."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir


def children(op: Any, *names: str) -> Iterator[Any]:
    """The ops that are nested in `op` by this path."""
    for child in [view.operation for view in op.regions[0].blocks[0].operations]:
        if child.name == names[0]:
            yield from children(child, *names[1:]) if names[1:] else [child]


def name_of(op: Any) -> str:
    return op.attributes["sym_name"].value


def host_ops(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            for child in list(block.operations):
                child = child.operation
                if child.name != "stream.cmd.execute":
                    yield from host_ops(child)
                yield child


def create(name: str, operands: list[Any], result: Any = None, **attributes: Any) -> Any:
    op = ir.Operation.create(name, [] if result is None else [result], operands, attributes)
    return None if result is None else op.result


def constant(value: int, type_: Any) -> Any:
    return create("arith.constant", [], type_, value=ir.IntegerAttr.get(type_, value))
