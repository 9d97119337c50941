"""Transposing a square of vectors in registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import one
from torchkiln.lowering.graph.dtypes import DType
from torchkiln.lowering.graph.index import Size, ceildiv, smaller
from torchkiln.lowering.graph.routine import Routine
from torchkiln.lowering.graph.scalar import Scalar, node


@dataclass(frozen=True)
class _Interleave:
    """The first or second halves of two vectors, lane by lane in turn."""

    dtype: DType
    lanes: int
    half: int

    def __call__(self, math: Arithmetic, *pair: Value) -> Value:
        start = self.half * self.lanes // 2
        mask = [side + start + lane for lane in range(self.lanes // 2) for side in (0, self.lanes)]
        vectors = [math.widened(value, self.dtype, self.lanes).ir for value in pair]
        return Value(one("vector.shuffle", vectors[0].type, *vectors, mask=ir.DenseI64ArrayAttr.get(mask)), self.lanes)


def transpose(
    routine: Routine,
    shape: tuple[int, int],
    lanes: int,
    read: Callable[[Size, Size], Scalar],
    write: Callable[[Size, Size, Scalar], None],
) -> None:
    """Calls `read(row, column)` with columns in the lanes, and `write(row, column, value)` with rows in them."""
    rows, columns = shape
    side = min(lanes, 1 << (min(shape).bit_length() - 1))
    with routine.loop(ceildiv(rows, side)) as down, routine.loop(ceildiv(columns, side)) as across:
        top, left = smaller(down * side, rows - side), smaller(across * side, columns - side)
        with routine.lanes(side) as lane:
            vectors = [routine.bind(read(top + row, left + lane)) for row in range(side)]
            for _ in range(side.bit_length() - 1):
                vectors = [
                    node("intrinsic", pair[0].dtype, pair, detail=_Interleave(pair[0].dtype, side, half))
                    for pair in zip(vectors, vectors[side // 2 :])
                    for half in (0, 1)
                ]
            for column, vector in enumerate(vectors):
                write(top + lane, left + column, vector)
