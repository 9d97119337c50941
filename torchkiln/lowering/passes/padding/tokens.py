"""The tokens of a batch, and the axes along which a tensor may hold them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchkiln.lowering.ir.index import Size, Var, variables_of
from torchkiln.lowering.ir.rewrite import Rewriter
from torchkiln.lowering.ir.scalar import Scalar, loop_variables
from torchkiln.lowering.ir.tensor import Computed

# Each is an expression of a token's variables. A token counts if any of them holds for it.
Conditions = tuple[Scalar, ...]


@dataclass(frozen=True)
class TokenAxes:
    """Which axes of a tensor count sequences and their tokens. Without `sequence`, `token` counts all tokens."""

    sequence: int | None
    token: int
    heads: int = 1  # places that each sequence takes along its axis


class Tokens:
    """The batch's sizes, and a variable for each."""

    def __init__(self, sequences: Size, length: Size) -> None:
        self.shape, self.count = (sequences, length), sequences * length
        self.variables, self.position = loop_variables(self.shape)
        self.flat = self.position[0] * length + self.position[1]
        self._heads: dict[int, Size] = {1: 0}
        self._rewriters: dict[tuple[Computed, TokenAxes], Rewriter] = {}

    def _heads_in(self, size: Size) -> int:
        """0 unless `size` is a fixed multiple of the number of sequences."""
        heads = size // self.shape[0]
        return heads if isinstance(heads, int) and heads * self.shape[0] == size else 0

    def _of_any_head(self, heads: int) -> Size:
        return self.position[0] * heads + self._heads.setdefault(heads, Var(heads).index)

    def candidates(self, shape: Sequence[Size]) -> list[TokenAxes]:
        """Any of them is right that the tensor's definition or readers then bear out."""
        found = [TokenAxes(None, axis) for axis, size in enumerate(shape) if size == self.count]
        for sequence, size in enumerate(shape[:2] if self.shape[0] != 1 else ()):
            heads = self._heads_in(size)
            if heads == 1 or (heads and sequence == 0 and len(shape) == 3):
                along = (axis for axis, each in enumerate(shape) if each == self.shape[1] and axis != sequence)
                found += (TokenAxes(sequence, axis, heads) for axis in along)
        return found

    def standing_in(self, tensor: Computed, axes: TokenAxes) -> Rewriter:
        """Puts the tokens' variables in place of the tensor's own."""
        if (tensor, axes) not in self._rewriters:
            places = {axes.token: self.flat}
            if axes.sequence is not None:
                places = {axes.sequence: self._of_any_head(axes.heads), axes.token: self.position[1]}
            self._rewriters[tensor, axes] = Rewriter({tensor.axes[axis]: at for axis, at in places.items()})
        return self._rewriters[tensor, axes]

    def token_at(self, position: Sequence[Size], axes: TokenAxes) -> tuple[Size, Size]:
        """The sequence and the place in it."""
        if axes.sequence is not None:
            return position[axes.sequence] // axes.heads, position[axes.token]
        flat, (sequences, length) = position[axes.token], self.shape
        return (0, flat) if sequences == 1 else (flat // length, flat % length)

    def is_read_by(self, load: Scalar, axes: TokenAxes) -> bool:
        """Whether the load reads just the token that the variables name."""
        if axes.sequence is None:
            return load.sizes[axes.token] == self.flat
        return self.token_at(load.sizes, axes) == tuple(self.position)

    def binding(self, load: Scalar, axes: TokenAxes) -> dict[Var, Size] | None:
        """If some of the load's variables run through all tokens: each of them in terms of the tokens' own."""
        sequence, place = map(variables_of, self.token_at(load.sizes, axes))
        found: dict[Var, Size] = {}
        for variable in sequence | place:
            if not isinstance(variable, Var):
                return None
            if variable in place and variable.extent in (self.count, self.shape[1]):
                found[variable] = self.flat if variable.extent == self.count else self.position[1]
            elif heads := self._heads_in(variable.extent):
                found[variable] = self._of_any_head(heads)
        return found if found and self.is_read_by(Rewriter(found)(load), axes) else None
