"""Gives tensors a row for each listed token, in place of one for each token."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.dtypes import int32
from torchkiln.lowering.ir.index import Symbol, Var, sole_atom
from torchkiln.lowering.ir.known import axes_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.program import Block
from torchkiln.lowering.ir.rewrite import Rewriter, loads_in, replace_all, substitute
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, const, loop_variables, reduction, scalar, where
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor, size_from, tensor_of
from torchkiln.lowering.passes.graph import Graph, redefine
from torchkiln.lowering.passes.padding.demand import Demand
from torchkiln.lowering.passes.padding.tokens import TokenAxes

_Item = TypeVar("_Item")


def _is_by_token(tensor: Computed, axes: TokenAxes) -> bool:
    if not isinstance(tensor, Contraction):
        return axes.heads == 1
    own = {tensor.axes[axis] for axis in (axes.sequence, axes.token) if axis is not None}
    is_plain = type(tensor) is Contraction and not tensor.window and axes.heads == 1
    return is_plain and own.isdisjoint({*tensor.right.variables, tensor.axes[tensor.column]})


def choose_packed(demand: Demand) -> dict[Computed, TokenAxes]:
    """Attention's scores stay as they are, and so do masked results that no product reads."""
    graph, zeros, length = demand.graph, demand.zeros, demand.tokens.shape[1]
    precedes_a_product: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node, Contraction) or node in precedes_a_product:
            precedes_a_product.update([node, *graph.operands[node]])
    packed, of_pairs = dict[Computed, TokenAxes](), set[Node]()
    for node in graph.nodes:
        if not isinstance(node, Computed) or node in graph.kernels or node not in zeros.masks.sources.follows_a_product:
            continue
        operands = graph.operands[node]
        if not isinstance(node, Contraction) and not of_pairs.isdisjoint(operands):
            of_pairs.add(node)
            continue
        is_gradient = node in precedes_a_product or any(x in packed and zeros.unless[x] for x in operands)
        choices = [*(zeros.unless[node] if is_gradient and demand.is_inner(node) else ()), *demand.unread[node]]
        if axes := next((each for each in choices if _is_by_token(node, each)), None):
            packed[node] = axes
        elif isinstance(node, Contraction) and node.shape[-1] == length and choices:
            if any(each.token == node.rank - 1 for each in choices) or node.shape[-2:] == (length, length):
                of_pairs.add(node)
    return packed


class Packing:
    """Has the tables of one call: where each token's row is, and which token each row holds."""

    def __init__(self, demand: Demand, packed: dict[Computed, TokenAxes]) -> None:
        self.demand, self.graph, self.tokens, self.chosen = demand, demand.graph, demand.tokens, packed
        self._rows_of: dict[Tensor, Computed] = {}
        self._sums = {node: found for node in self.graph.nodes if (found := self._sum_over_tokens(node))}
        zeros = [demand.zeros.unless[tensor].get(axes, ()) for tensor, axes in packed.items()]
        zeros += (demand.zeros.of(term) or () for term, _ in self._sums.values())
        # With its first token listed, a sequence's padding can borrow a row of the same sequence.
        conditions = [scalar(self.tokens.position[1]).eq(0), *demand.wanted, *(x for each in zeros for x in each)]
        self._list(functools.reduce(operator.or_, dict.fromkeys(conditions)))

    def _list(self, condition: Scalar) -> None:
        shape = self.tokens.shape
        self.is_listed = Computed(shape, self.tokens.variables, condition)
        self.is_listed.is_kept = True
        with Routine() as routine:
            self.rows = routine.output(shape, int32)
            self.sequences, self.places = (routine.output([self.tokens.count], int32) for _ in range(2))
            total, count = routine.output((), int32), routine.variable(const(0, int32))
            with routine.loop(shape[0]) as sequence, routine.loop(shape[1]) as place:
                routine.write(self.sequences, [count.get()], scalar(sequence))
                routine.write(self.places, [count.get()], scalar(place))
                count.set(count.get() + self.is_listed.at(sequence, place).to(int32))
                routine.write(self.rows, [sequence, place], count.get() - 1)
            routine.write(total, [], count.get())
        routine.origin = replace(routine.origin, op="list of tokens")
        self.count = size_from(total.at(), at_most=self.tokens.count)

    def _sum_over_tokens(self, node: Node) -> tuple[Scalar, Rewriter] | None:
        """If it sums over all tokens a term that is zero at most: that term on their variables, and the way there."""
        if type(node) not in (Computed, Contraction) or not isinstance(node, Computed) or node in self.chosen:
            return None
        body = node.body
        if body.op is not Opcode.REDUCE or body.combiner is not Opcode.ADD or getattr(node, "window", None):
            return None
        if body.sizes == (self.tokens.count,):
            on_tokens = Rewriter({body.loops[0]: self.tokens.flat})
        elif body.sizes in (self.tokens.shape, self.tokens.shape[::-1]) and type(node) is Computed:
            order = 1 if body.sizes == self.tokens.shape else -1
            on_tokens = Rewriter(dict(zip(body.loops[::order], self.tokens.position, strict=True)))
        else:
            return None
        gains = isinstance(node, Contraction) or any(each in self.chosen for each in self.graph.operands[node])
        term = on_tokens(body.args[0])
        return (term, on_tokens) if gains and self.demand.zeros.of(term) is not None else None

    def apply(self, block: Block) -> None:
        symbol = sole_atom(self.count)
        assert isinstance(symbol, Symbol) and isinstance(symbol.read_from, Tensor)
        _move_to_the_start([symbol.read_from, self.rows, self.sequences, self.places], self.graph, block)
        for attention in self.demand.masked:
            attention.skips_padding = True
        for node in self.graph.nodes:
            if isinstance(node, Attention) and self.demand.unread[node]:
                node.is_wanted = self.is_listed.at(node.position[0], node.position[-2])
            elif isinstance(node, Computed) and node in self.chosen:
                redefine(self.graph, node, self._from_rows(node, self.chosen[node]))
            elif isinstance(node, Computed) and node in self._sums:
                redefine(self.graph, node, self._summed_over_rows(node, *self._sums[node]))

    def _in_row(self, value: Scalar, row: Var) -> Scalar:
        """`value`, which is on the tokens' variables, at the token that `row` holds."""
        direct = {}
        for load in loads_in([value]):
            source = tensor_of(load)
            if isinstance(source, Computed) and source in self._rows_of:
                if self.tokens.is_read_by(load, axes := self.chosen[source]):
                    direct[load] = self._rows_of[source].stored(row.index, *_others(load.sizes, axes))
        tables = zip(self.tokens.variables, (self.sequences, self.places), strict=True)
        listed = {variable: table.at(row.index).as_index() for variable, table in tables}
        return substitute(replace_all(value, direct), listed)

    def _from_rows(self, tensor: Computed, axes: TokenAxes) -> Computed:
        row, on_tokens = Var(self.count), self.tokens.standing_in(tensor, axes)
        variables = [row, *_others(tensor.axes, axes)]
        shape = [self.count, *_others(tensor.shape, axes)]
        if isinstance(tensor, Contraction):
            left, column = self._in_row(on_tokens(tensor.left), row), variables.index(tensor.axes[tensor.column])
            rows: Computed = Contraction(shape, variables, tensor.depth, left, tensor.right, column)
        else:
            rows = Computed(shape, variables, self._in_row(on_tokens(tensor.body), row))
        rows.is_kept, tensor.is_kept, tensor.order = tensor.is_kept, False, None
        self._rows_of[tensor] = rows
        own, position = loop_variables(tensor.shape)
        token = self.tokens.token_at(position, axes)
        value = Tensor._element(rows, (self.rows.at(*token).as_index(), *_others(position, axes)))
        is_zero_elsewhere = axes in self.demand.zeros.unless[tensor]
        return Computed(tensor.shape, own, where(self.is_listed.at(*token), value, 0) if is_zero_elsewhere else value)

    def _summed_over_rows(self, tensor: Computed, term: Scalar, on_tokens: Rewriter) -> Computed:
        row = Var(self.count)
        if not isinstance(tensor, Contraction):
            total = reduction(Opcode.ADD, [row], [self.count], self._in_row(term, row))
            return Computed(tensor.shape, tensor.axes, total)
        left, right = (self._in_row(on_tokens(each), row) for each in (tensor.left, tensor.right))
        if len(loads_in([left])) > 1:  # A product is fast only if its left operand lies in even steps.
            variables = [row, *(each for each in axes_of(left) if each is not row)]
            own, position = loop_variables([each.extent for each in variables])
            copy = Computed([each.extent for each in own], own, substitute(left, dict(zip(variables, position))))
            left = Tensor._element(copy, tuple(each.index for each in variables))
        return Contraction(tensor.shape, tensor.axes, [row], left, right, tensor.column)


def _others(items: Sequence[_Item], axes: TokenAxes) -> list[_Item]:
    return [item for axis, item in enumerate(items) if axis not in (axes.sequence, axes.token)]


def _move_to_the_start(roots: Sequence[Node], graph: Graph, block: Block) -> None:
    """Puts these nodes, and all that they need, ahead of the layers."""
    cone = Graph(replace(block, results=list(roots), checks=[]))  # type: ignore[arg-type]
    for number, node in enumerate(cone.nodes):
        node.serial = (*block.start.serial, number)
        graph.operands.setdefault(node, cone.operands[node])
