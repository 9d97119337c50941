"""Computes only the tokens of a padded batch that a result depends on.

Layers other than attention treat each token by itself. A token matters if some query sees it as a key, or if the end of
the model reads it: by its position, by an index, or with a weight that is not zero. Each call works those out from its
masks, and lists them. The tensors in between then have a row for each listed token, and nothing is copied:
attention and the end of the model read a token's row through a table.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.dtypes import int32
from torchkiln.lowering.ir.index import UNBOUNDED, Size, Symbol, Var, estimate, product, sole_atom, variables_of
from torchkiln.lowering.ir.known import axes_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.program import Block, Branch
from torchkiln.lowering.ir.rewrite import Rewriter, children, loads_in, replace_all, substitute, walk
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, const, loop_variables, reduction, scalar
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor, size_from, tensor_of
from torchkiln.lowering.kernels.attention import FusedAttention, fits_a_kernel
from torchkiln.lowering.kernels.bases.masks import FAR_BELOW, hides
from torchkiln.lowering.passes.graph import Graph, redefine

_LEAST_TOKENS = 24  # in the example; for fewer, finding the padding costs more than it can save
_LEAST_WORK = 20_000_000  # multiply-adds, likewise
_MOST_PICKED = 8  # tokens of each sequence
_MOST_OPENED = 6  # ops between a mask and its use


@dataclass(frozen=True)
class _TokenAxes:
    """Which axes of a tensor count sequences and their tokens. Without `sequence`, `token` counts all tokens."""

    sequence: int | None
    token: int


class _Tokens:
    """The batch's sizes, and a variable for each."""

    def __init__(self, sequences: Size, length: Size) -> None:
        self.shape = sequences, length
        self.variables, self.position = loop_variables(self.shape)
        self.flat = self.position[0] * length + self.position[1]

    def at(self, axes: _TokenAxes) -> dict[int, Size]:
        if axes.sequence is None:
            return {axes.token: self.flat}
        return {axes.sequence: self.position[0], axes.token: self.position[1]}

    def axes_of(self, load: Scalar) -> _TokenAxes | None:
        """If the load reads just the token that the variables name."""
        moving = [axis for axis, at in enumerate(load.sizes) if not variables_of(at).isdisjoint(self.variables)]
        candidates = [_TokenAxes(None, *moving)] if len(moving) == 1 else []
        candidates += [_TokenAxes(*each) for each in (moving, moving[::-1]) if len(moving) == 2]
        shape = tensor_of(load).shape
        return next(
            (x for x in candidates if self.fit(shape, x) and self.at(x).items() <= {*enumerate(load.sizes)}), None
        )

    def fit(self, shape: Sequence[Size], axes: _TokenAxes) -> bool:
        if axes.sequence is None:
            return shape[axes.token] == self.shape[0] * self.shape[1]
        return (shape[axes.sequence], shape[axes.token]) == self.shape

    def guess(self, shape: Sequence[Size]) -> _TokenAxes | None:
        """The usual places. Any choice is right that the tensor's definition and readers then bear out."""
        usual = [_TokenAxes(0, 1), _TokenAxes(1, 0)] if self.shape[0] != 1 and len(shape) > 1 else []
        usual += [_TokenAxes(None, axis) for axis in range(min(len(shape), 2))]
        return next((axes for axes in usual if self.fit(shape, axes)), None)

    def standing_in(self, tensor: Computed, axes: _TokenAxes) -> Rewriter:
        return Rewriter({tensor.axes[axis]: at for axis, at in self.at(axes).items()})


class _Analysis:
    """From the results backwards: the tensors whose rows of padding nothing reads, and which tokens are read."""

    def __init__(self, graph: Graph, tokens: _Tokens) -> None:
        self.graph, self.tokens = graph, tokens
        self.follows_a_product: set[Node] = set()
        for node in graph.nodes:
            if isinstance(node, Contraction | Attention) or not self.follows_a_product.isdisjoint(graph.operands[node]):
                self.follows_a_product.add(node)
        self.region: dict[Computed, _TokenAxes] = {}
        self.masked: list[Attention] = []  # those that read keys from the region
        self.wanted: list[Scalar] = []  # conditions on the tokens' variables, under which the model's end reads one
        readers = graph.readers()
        for node in reversed(graph.nodes):
            is_inner = all(isinstance(each, Attention) for each in graph.needed_whole.get(node, ()))
            if isinstance(node, Computed) and is_inner and node in self.follows_a_product:
                self._try(node, [reader for reader in readers[node] if reader is not None])

    def _try(self, tensor: Computed, readers: Sequence[Node]) -> None:
        found: list[_TokenAxes | None] = []
        masked, others = [], []
        for reader in readers:
            if isinstance(reader, Attention) and (read := self._read_by_attention(reader, tensor)):
                found += read[0]
                masked += [reader] * read[1]
            elif isinstance(reader, Computed) and reader in self.region and not isinstance(reader, Attention):
                body = self.tokens.standing_in(reader, self.region[reader])(reader.body)
                found += (self.tokens.axes_of(load) for load in loads_in([body]) if tensor_of(load) is tensor)
            else:
                others.append(reader)
        axes = found[0] if found else self.tokens.guess(tensor.shape)
        if axes is None or any(each != axes for each in found) or not self._is_by_token(tensor, axes):
            return
        wanted = [condition for reader in others for condition in self._wanted_by(reader, tensor, axes)]
        if not any(condition is None for condition in wanted):
            self.region[tensor] = axes
            self.masked += (each for each in masked if each not in self.masked)
            self.wanted += (condition for condition in wanted if condition is not None)

    def _is_by_token(self, tensor: Computed, axes: _TokenAxes) -> bool:
        if isinstance(tensor, Attention):
            return tensor.rank > 2 and axes == self._query_axes(tensor)
        if type(tensor) is not Contraction:
            return not isinstance(tensor, Contraction)
        own = {tensor.axes[axis] for axis in self.tokens.at(axes)}
        return not tensor.window and own.isdisjoint({*tensor.right.variables, tensor.axes[tensor.column]})

    def _query_axes(self, attention: Attention) -> _TokenAxes:
        return _TokenAxes(None if self.tokens.shape[0] == 1 else 0, attention.rank - 2)

    def _read_by_attention(self, attention: Attention, tensor: Tensor) -> tuple[list[_TokenAxes | None], bool] | None:
        """How each load reads the tensor, and whether one does so as a key or a value."""
        scores, tokens = attention.scores, self.tokens
        queries, keys, others = (
            [load for load in loads_in(values) if tensor_of(load) is tensor]
            for values in ([scores.query], [attention.stored_key, attention.stored_value], [scores.value, scores.scale])
        )
        if others or (queries and attention not in self.region) or (keys and not self.may_hide_tokens(attention)):
            return None
        as_query = tokens.standing_in(attention, self.region[attention]) if queries else Rewriter({})
        loads = [*map(as_query, queries), *map(self.as_key(attention), keys)]
        return ([*map(tokens.axes_of, loads)], bool(keys)) if loads else None

    def as_key(self, attention: Attention) -> Rewriter:
        return Rewriter({attention.axes[0]: self.tokens.position[0], attention.keys: self.tokens.position[1]})

    def may_hide_tokens(self, attention: Attention) -> bool:
        if attention.rank < 3 or (attention.shape[0], attention.keys.extent) != self.tokens.shape:
            return False
        hidden = hides(attention.scores.value, attention.scores.product, FAR_BELOW)
        return attention.keys in hidden.variables and self._is_early(hidden) and not attention.scores.causal

    def _is_early(self, value: Scalar) -> bool:
        """Whether it can be known before the first layer runs."""
        tensors = [*map(tensor_of, loads_in([value]))]
        return self.follows_a_product.isdisjoint(tensors) and not any(isinstance(x.producer, Branch) for x in tensors)

    def _wanted_by(self, reader: Node, tensor: Tensor, axes: _TokenAxes) -> Iterator[Scalar | None]:
        """For each load by a reader outside the region: when it needs a token, or None if that is unknown."""
        values = self.graph.expressions(reader)
        loads = [load for load in loads_in(values) if tensor_of(load) is tensor]
        if not loads or not isinstance(reader, Computed):
            yield None
        for load in loads:
            sequence, token = self._token_of(load, axes)
            pairs = zip((sequence, token), self.tokens.position, self.tokens.shape, strict=True)
            whole = {
                variable: own
                for at, own, size in pairs
                if isinstance(variable := sole_atom(at), Var) and variable.extent == size
            }
            if sole_atom(token) in whole and (sequence == 0 or len(whole) == 2):
                yield self._weighted(values, load, whole)
            else:
                yield self._picked(sequence, token)

    def _picked(self, sequence: Size, token: Size) -> Scalar | None:
        """When a token is among the few that a load reads by position or by index."""
        is_read = scalar(sequence).eq(self.tokens.position[0]) & scalar(token).eq(self.tokens.position[1])
        loops = [each for each in axes_of(is_read) if each not in self.tokens.variables]
        if not self._is_early(is_read) or any(each.extent is UNBOUNDED for each in loops):
            return None
        if is_read.variables - {*loops, *self.tokens.variables}:
            return None
        if estimate(product(each.extent for each in loops)) > _MOST_PICKED * estimate(self.tokens.shape[0]):
            return None
        own, position = loop_variables([each.extent for each in loops])
        return reduction(Opcode.MAX, own, [x.extent for x in own], substitute(is_read, dict(zip(loops, position))))

    def _token_of(self, load: Scalar, axes: _TokenAxes) -> tuple[Size, Size]:
        if axes.sequence is not None:
            return load.sizes[axes.sequence], load.sizes[axes.token]
        flat, (sequences, length) = load.sizes[axes.token], self.tokens.shape
        return (0, flat) if sequences == 1 else (flat // length, flat % length)

    def _weighted(self, values: Sequence[Scalar], load: Scalar, own: dict[Var, Size]) -> Scalar | None:
        """When the load counts, if its one use is a product with, or a choice by, something known of its token."""
        users = [each for each in walk(values) if load in children(each)]
        if load in values or len(users) != 1 or users[0].args.count(load) != 1:
            return None
        (user,), counts = users, None
        if user.op is Opcode.MUL:
            counts = user.args[user.args[0] is load].ne(0)
        elif user.op is Opcode.SELECT and user.args[0] is not load:
            counts = user.args[0] if user.args[1] is load else ~user.args[0]
        if counts is None or not self._is_early(counts):
            return None
        counts = _opened(counts, lambda inner: not inner.variables <= own.keys())
        return substitute(counts, own) if counts.variables <= own.keys() else None


def _opened(value: Scalar, should_open: Callable[[Scalar], bool]) -> Scalar:
    """With loads replaced by their tensors' definitions, which shows the axes along which they only repeat."""
    for _ in range(_MOST_OPENED):
        loads = [x for x in loads_in([value]) if type(x.detail) is Computed and should_open(x)]
        if not loads:
            break
        value = replace_all(value, {x: x.detail.expanded(x.sizes) for x in loads if isinstance(x.detail, Computed)})
    return value


class _Packing:
    """The tables of one call: where each token's row is, and which token each row holds."""

    def __init__(self, analysis: _Analysis) -> None:
        self.tokens = tokens = analysis.tokens
        self._common: dict[tuple[int, Size], Var] = {}
        masks = dict.fromkeys(self._masks(analysis, attention) for attention in analysis.masked)
        # With its first token listed, a sequence's padding can borrow a row of the same sequence.
        conditions = [
            scalar(tokens.position[1]).eq(0),
            *dict.fromkeys(analysis.wanted),
            *(self._is_seen(*x) for x in masks),
        ]
        self.is_listed = Computed(tokens.shape, tokens.variables, functools.reduce(operator.or_, conditions))
        self.is_listed.is_kept = True
        with Routine() as routine:
            self.rows = routine.output(tokens.shape, int32)
            self.sequences, self.places = (routine.output([tokens.shape[0] * tokens.shape[1]], int32) for _ in range(2))
            total, count = routine.output((), int32), routine.variable(const(0, int32))
            with routine.loop(tokens.shape[0]) as sequence, routine.loop(tokens.shape[1]) as place:
                routine.write(self.sequences, [count.get()], scalar(sequence))
                routine.write(self.places, [count.get()], scalar(place))
                count.set(count.get() + self.is_listed.at(sequence, place).to(int32))
                routine.write(self.rows, [sequence, place], count.get() - 1)
            routine.write(total, [], count.get())
        routine.origin = replace(routine.origin, op="list of tokens")
        self.count = size_from(total.at())
        symbol = sole_atom(self.count)
        assert isinstance(symbol, Symbol) and isinstance(symbol.read_from, Tensor)
        symbol.typical = estimate(tokens.shape[0] * tokens.shape[1])
        self.roots: list[Node] = [symbol.read_from, self.rows, self.sequences, self.places]

    def _masks(self, analysis: _Analysis, attention: Attention) -> tuple[Scalar, Scalar]:
        """Whether a key is far below, and whether it is at minus infinity, on variables that equal layers share."""
        others = {
            x: self._common.setdefault((n, x.extent), Var(x.extent)).index for n, x in enumerate(attention.axes) if n
        }
        far, excluded = (
            substitute(
                analysis.as_key(attention)(hides(attention.scores.value, attention.scores.product, limit)), others
            )
            for limit in (FAR_BELOW, -math.inf)
        )
        return far, excluded

    def _is_seen(self, far: Scalar, excluded: Scalar) -> Scalar:
        """Whether any query gives the token weight. One whose keys are all far below gives it to all of them."""
        token = self.tokens.variables[1]
        far, excluded = (_opened(each, lambda load: len(load.variables) > 2) for each in (far, excluded))
        queries = [x for x in self._common.values() if x in far.variables | excluded.variables]
        shows = ~far
        if excluded is not far:
            axes, key = [self.tokens.variables[0], *queries], Var(token.extent)
            row = reduction(Opcode.MIN, [key], [key.extent], substitute(far, {token: key.index}))
            own, position = loop_variables([axis.extent for axis in axes])
            blind = Computed([axis.extent for axis in axes], own, substitute(row, dict(zip(axes, position))))
            blind.is_kept = True
            shows |= blind.at(*(axis.index for axis in axes)) & ~excluded
        return reduction(Opcode.MAX, queries, [axis.extent for axis in queries], shows)

    def row_of(self, axes: _TokenAxes, position: Sequence[Size]) -> list[Size]:
        """Where a packed tensor has the element at `position` of the padded one."""
        token, length = position[axes.token], self.tokens.shape[1]
        if axes.sequence is not None:
            at = position[axes.sequence], token
        else:
            at = (0, token) if self.tokens.shape[0] == 1 else (token // length, token % length)
        rest = [index for axis, index in enumerate(position) if axis not in (axes.sequence, axes.token)]
        return [self.rows.at(*at).as_index(), *rest]


def _move_to_the_start(roots: Sequence[Node], graph: Graph, block: Block) -> None:
    """Puts these nodes, and all that they need, ahead of the layers."""
    cone = Graph(replace(block, results=list(roots), checks=[]))  # type: ignore[arg-type]
    for number, node in enumerate(cone.nodes):
        node.serial = (*block.start.serial, number)
        graph.operands.setdefault(node, cone.operands[node])


def _pack(graph: Graph, analysis: _Analysis, packing: _Packing) -> None:
    tokens, packed = analysis.tokens, dict[Tensor, tuple[Computed, _TokenAxes]]()
    for tensor in graph.nodes:
        if not isinstance(tensor, Computed) or (axes := analysis.region.get(tensor)) is None:
            continue
        if isinstance(tensor, Attention):
            tensor.is_wanted = packing.is_listed.at(tensor.position[0], tensor.position[-2])
            continue
        row, kept = Var(packing.count), [axis for axis in range(tensor.rank) if axis not in tokens.at(axes)]
        tables = zip(tokens.variables, (packing.sequences, packing.places), strict=True)
        listed = Rewriter({variable: table.at(row.index).as_index() for variable, table in tables})

        def in_rows(
            value: Scalar, tensor: Computed = tensor, axes: _TokenAxes = axes, row: Var = row, listed: Rewriter = listed
        ) -> Scalar:
            value = tokens.standing_in(tensor, axes)(value)
            direct = {}
            for load in loads_in([value]):
                if (source := packed.get(tensor_of(load))) and tokens.axes_of(load) == source[1]:
                    rest = [at for axis, at in enumerate(load.sizes) if axis not in tokens.at(source[1])]
                    direct[load] = source[0].stored(row.index, *rest)
            return listed(replace_all(value, direct))

        shape, variables = (
            [packing.count, *(tensor.shape[axis] for axis in kept)],
            [row, *(tensor.axes[axis] for axis in kept)],
        )
        if isinstance(tensor, Contraction):
            column = kept.index(tensor.column) + 1
            rows: Computed = Contraction(shape, variables, tensor.depth, in_rows(tensor.left), tensor.right, column)
        else:
            rows = Computed(shape, variables, in_rows(tensor.body))
        rows.is_kept, tensor.is_kept, tensor.order = tensor.is_kept, False, None
        packed[tensor] = rows, axes
        own, position = loop_variables(tensor.shape)
        redefine(
            graph, tensor, Computed(tensor.shape, own, Tensor._element(rows, tuple(packing.row_of(axes, position))))
        )


def skip_padding(plain: Graph, block: Block, cpu: Cpu) -> bool:
    """Returns whether it has changed the graph."""
    attentions = [node for node in plain.nodes if isinstance(node, Attention)]
    if not all(node.rank > 2 and fits_a_kernel(node) and not node.skips_padding for node in attentions):
        return False
    if any(isinstance(node, Branch) for node in plain.nodes) or not any(_varies(plain, node) for node in attentions):
        return False
    graph = Graph(block, lambda node: FusedAttention.match(node, cpu))  # in which attention reads its operands directly
    for shape in dict.fromkeys((node.shape[0], node.keys.extent) for node in attentions):
        if 0 in shape or estimate(shape[0] * shape[1]) < _LEAST_TOKENS:
            continue
        analysis = _Analysis(graph, _Tokens(*shape))
        products = [each for each in analysis.region if isinstance(each, Contraction)]
        work = sum(estimate(product([each.numel, *(axis.extent for axis in each.depth)])) for each in products)
        if work >= _LEAST_WORK and any(_varies(graph, each) for each in analysis.masked):
            packing = _Packing(analysis)
            _move_to_the_start(packing.roots, graph, block)
            for attention in analysis.masked:
                attention.skips_padding = True
            _pack(graph, analysis, packing)
            return True
    return False


def _varies(graph: Graph, attention: Attention) -> bool:
    """Whether its mask follows from an argument. One that is fixed, such as a causal one, hides no padding."""
    pending: list[Node] = [*map(tensor_of, loads_in([attention.scores.value]))]
    seen = set(pending)
    for node in pending:
        if type(node) is Tensor and node.producer is None and not node.is_frozen:
            return True
        fresh = [operand for operand in graph.operands.get(node, ()) if operand not in seen]
        seen.update(fresh)
        pending += fresh
    return False
