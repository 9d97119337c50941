"""From the results backwards: the tensors whose values matter at only some tokens, and at which."""

from __future__ import annotations

from collections import defaultdict

from torchkiln.lowering.ir.attention import Attention, AttentionGradients, Softmax
from torchkiln.lowering.ir.index import Size, Var
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.rewrite import Rewriter, children, loads_in
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor, tensor_of
from torchkiln.lowering.passes.padding.tokens import Conditions, TokenAxes
from torchkiln.lowering.passes.padding.zeros import Zeros, joined


def _loads_of(tensor: Tensor, *values: Scalar) -> list[Scalar]:
    return [load for load in loads_in(values) if tensor_of(load) is tensor]


class Demand:
    def __init__(self, zeros: Zeros) -> None:
        self.zeros, self.masks, self.tokens = zeros, zeros.masks, zeros.tokens
        self.graph, sources = self.masks.sources.graph, self.masks.sources
        # For each tensor: the axes along which any finite value will do where none of `wanted` holds.
        self.unread: dict[Node, list[TokenAxes]] = defaultdict(list)
        self.wanted: dict[Scalar, None] = {}
        self.masked: list[Attention] = []  # those whose hidden keys may be any such value
        self.relies_on_a_mask = False
        for node in reversed(self.graph.nodes):
            if isinstance(node, Softmax):
                self._note_hidden_scores(node)
            if isinstance(node, Computed) and node in sources.follows_a_product and self._may_be_unread(node):
                for axes in self.tokens.candidates(node.shape):
                    if axes not in zeros.unless[node] and axes not in self.unread[node]:
                        self._try(node, axes)

    def is_inner(self, tensor: Computed) -> bool:
        """Whether no caller, routine or check needs all of it in memory."""
        return all(each in self.graph.kernels for each in self.graph.needed_whole.get(tensor, ()))

    def _may_be_unread(self, tensor: Computed) -> bool:
        """Other kinds of product have kernels that read more than their definitions show."""
        is_special = isinstance(tensor, Contraction) and (type(tensor) is not Contraction or tensor.window)
        return self.is_inner(tensor) and not is_special and not isinstance(tensor, AttentionGradients)

    def _note_hidden_scores(self, softmax: Softmax) -> None:
        for axes, seen in self.zeros.unless[softmax].items():
            scores = self.masks.sources.masked_scores[softmax]
            load, source = self.tokens.standing_in(softmax, axes)(scores.load), tensor_of(scores.load)
            if type(source) is Contraction and not source.window:
                self.unread[source] += (
                    x for x in self.tokens.candidates(source.shape) if self.tokens.is_read_by(load, x)
                )
                self.wanted.update(dict.fromkeys(seen))
                self.relies_on_a_mask |= self.masks.sources.varies(scores.value)

    def _try(self, tensor: Computed, axes: TokenAxes) -> None:
        if isinstance(tensor, Attention) and (axes.sequence or 0, axes.token, axes.heads) != (0, tensor.rank - 2, 1):
            return
        wanted: list[Scalar] = []
        readers = self.masks.sources.readers[tensor]
        for reader in readers:
            if not isinstance(reader, Computed) or (found := self._wanted_by(reader, tensor, axes)) is None:
                return
            wanted += found
        self.unread[tensor].append(axes)
        self.wanted.update(dict.fromkeys(wanted))
        for reader in readers:
            if isinstance(reader, Attention) and _loads_of(tensor, reader.stored_key, reader.stored_value):
                self.masked.append(reader)
                self.relies_on_a_mask |= self.masks.sources.varies(reader.scores.value)

    def _wanted_by(self, reader: Computed, tensor: Tensor, axes: TokenAxes) -> Conditions | None:
        """When the reader needs a token, beyond those at which it is needed itself. None if that is unknown."""
        if isinstance(reader, AttentionGradients) and reader in self.graph.kernels:
            queries = _loads_of(tensor, reader.forward.scores.query, reader.gradient)
            return self._by_attention(reader.forward, tensor, axes, queries, self.zeros.of_gradient(reader))
        if isinstance(reader, Attention):
            queries = _loads_of(tensor, reader.scores.query)
            return self._by_attention(reader, tensor, axes, queries, () if self.unread[reader] else None)
        loads, own = _loads_of(tensor, reader.body), [self.tokens.standing_in(reader, x) for x in self.unread[reader]]
        others = [load for load in loads if not any(self.tokens.is_read_by(each(load), axes) for each in own)]
        return joined(*(self._by_load(reader.body, load, axes) for load in others)) if loads else None

    def _by_attention(
        self, attention: Attention, tensor: Tensor, axes: TokenAxes, queries: list[Scalar], wanted: Conditions | None
    ) -> Conditions | None:
        """`wanted` says when a query counts."""
        keys = _loads_of(tensor, attention.stored_key, attention.stored_value)
        as_query, as_key = self.zeros.as_query(attention), self.masks.as_key(attention)
        if _loads_of(tensor, attention.scores.value, attention.scores.scale) or not (queries or keys):
            return None
        if not all(as_query and self.tokens.is_read_by(as_query(load), axes) for load in queries):
            return None
        if not all(self.tokens.is_read_by(as_key(load), axes) for load in keys):
            return None
        return joined(wanted if queries else (), self.masks.seen_by_attention(attention) if keys else ())

    def _by_load(self, body: Scalar, load: Scalar, axes: TokenAxes) -> Conditions | None:
        if binding := self.tokens.binding(load, axes):
            return self._weighted(body, load, binding)
        return self.masks.picked(*self.tokens.token_at(load.sizes, axes))

    def _weighted(self, body: Scalar, load: Scalar, binding: dict[Var, Size]) -> Conditions | None:
        """When the load counts, if each use of it is multiplied by zero, or not chosen, at the other tokens."""
        on_tokens, known = Rewriter(binding), dict[Scalar, Conditions | None]()

        def counts(value: Scalar) -> Conditions | None:
            if value not in known:
                inner = None if value is load else joined(*map(counts, children(value)))
                known[value] = inner if inner is not None or not value.variables >= binding.keys() else ended(value)
            return known[value]

        def ended(value: Scalar) -> Conditions | None:
            if value.op in (Opcode.SELECT, Opcode.GUARD):
                condition, yes, no = map(counts, value.args)
                if condition is not None and (yes is not None or no is not None):
                    is_chosen = on_tokens(value.args[0] if yes is None else ~value.args[0])
                    if (found := joined(condition, yes or no or (), self.masks.of_the_token(is_chosen))) is not None:
                        return found
            return self.zeros.of(on_tokens(value))

        return counts(body)
