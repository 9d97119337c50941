"""What a call can know of its tokens before the first layer runs: which are seen as keys, picked, or given weight."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torchkiln.lowering.ir.attention import Attention, Softmax
from torchkiln.lowering.ir.index import UNBOUNDED, Size, Var, estimate, product
from torchkiln.lowering.ir.known import axes_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.program import Branch
from torchkiln.lowering.ir.rewrite import Rewriter, has_loop, loads_in, replace_all, substitute
from torchkiln.lowering.ir.scalar import Scalar, local, loop_variables, reduction, scalar
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor, tensor_of
from torchkiln.lowering.kernels.bases.masks import FAR_BELOW, hides
from torchkiln.lowering.passes.graph import Graph
from torchkiln.lowering.passes.padding.tokens import Conditions, TokenAxes, Tokens

_MOST_PICKED = 8  # tokens of each sequence
_MOST_OPENED = 6  # ops between a mask and its use


class MaskedScores(NamedTuple):
    """A softmax's operand `value`, in which `product` stands for `load`. Nothing else reads the loaded tensor."""

    value: Scalar
    product: Scalar
    load: Scalar


class Sources:
    """What each tensor of a graph follows from."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers = graph, graph.readers()
        self.follows_a_product: set[Node] = set()
        self._follows_an_argument: set[Node] = set()
        for node in graph.nodes:
            operands = graph.operands[node]
            if isinstance(node, Contraction | Attention) or not self.follows_a_product.isdisjoint(operands):
                self.follows_a_product.add(node)
            is_argument = type(node) is Tensor and not (node.producer or node.is_frozen or node.is_state)
            if is_argument or not self._follows_an_argument.isdisjoint(operands):
                self._follows_an_argument.add(node)
        softmaxes = (node for node in graph.nodes if isinstance(node, Softmax))
        self.masked_scores = {node: found for node in softmaxes if (found := self._scores_of(node))}

    def is_early(self, value: Scalar) -> bool:
        """Whether it can be known before the first layer runs."""
        tensors = [*map(tensor_of, loads_in([value]))]
        return self.follows_a_product.isdisjoint(tensors) and not any(isinstance(x.producer, Branch) for x in tensors)

    def varies(self, value: Scalar) -> bool:
        """Whether it follows from an argument. A mask that does not, such as a causal one, hides no padding."""
        return not self._follows_an_argument.isdisjoint(map(tensor_of, loads_in([value])))

    def _scores_of(self, softmax: Softmax) -> MaskedScores | None:
        value, readers = softmax.source.stored(*softmax.position), 2  # its peak and its exponentials
        for _ in range(_MOST_OPENED):
            loads = [each for each in loads_in([value]) if tensor_of(each) in self.follows_a_product]
            if len(loads) != 1 or len(self.readers[tensor := tensor_of(loads[0])]) != readers:
                return None
            if type(tensor) is not Computed or has_loop(tensor.body):
                stand_in = local(tensor.dtype)
                return MaskedScores(replace_all(value, {loads[0]: stand_in}), stand_in, loads[0])
            value, readers = replace_all(value, {loads[0]: tensor.expanded(loads[0].sizes)}), 1
        return None

    def padded_batches(self) -> Iterable[tuple[Size, Size]]:
        """The sequences and the length of each attention whose mask varies."""
        attentions = (node for node in self.graph.nodes if isinstance(node, Attention))
        found = [(node.shape[0], node.keys.extent) for node in attentions if self.varies(node.scores.value)]
        for softmax, scores in self.masked_scores.items():
            if softmax.rank > 2 and self.varies(scores.value):
                found.append((softmax.shape[0], softmax.shape[-1]))
        return dict.fromkeys(found)


def _opened(value: Scalar, should_open: Callable[[Scalar], bool]) -> Scalar:
    """With loads replaced by their tensors' definitions, which shows the axes along which they only repeat."""
    for _ in range(_MOST_OPENED):
        loads = [x for x in loads_in([value]) if type(x.detail) is Computed and should_open(x)]
        if not loads:
            break
        value = replace_all(value, {x: x.detail.expanded(x.sizes) for x in loads if isinstance(x.detail, Computed)})
    return value


class Masks:
    def __init__(self, sources: Sources, tokens: Tokens) -> None:
        self.sources, self.tokens = sources, tokens
        self._common: dict[tuple[int, Size], Var] = {}
        self._is_seen = functools.cache(self._seen_despite)

    def of_the_token(self, condition: Scalar) -> Conditions | None:
        """The condition, if it is early, and tells apart the tokens that the variables name and nothing else."""
        own = set(self.tokens.variables)
        if self.tokens.variables[1] not in condition.variables or not self.sources.is_early(condition):
            return None
        if loads_in([condition]) and not self.sources.varies(condition):
            return None
        condition = _opened(condition, lambda inner: not inner.variables <= own)
        return (condition,) if condition.variables <= own else None

    def as_a_weight(self, factor: Scalar) -> Conditions | None:
        """When a mask that multiplies is not zero. What follows from features, as a norm's scale does, is no mask."""
        found = self.of_the_token(factor.ne(0)) if self.sources.varies(factor) else None
        cone: list[Node] = [*map(tensor_of, loads_in(found or ()))]
        for node in cone:
            if isinstance(node, Tensor) and node.dtype.is_float and estimate(node.numel) > estimate(self.tokens.count):
                if not isinstance(node, Computed) or node.axes[-1] in node.body.variables:
                    return None
            cone += (each for each in self.sources.graph.operands.get(node, ()) if each not in cone)
        return found

    def picked(self, sequence: Size, place: Size) -> Conditions | None:
        """When a token is among a few that are named by position or by index."""
        is_named = scalar(sequence).eq(self.tokens.position[0]) & scalar(place).eq(self.tokens.position[1])
        loops = [each for each in axes_of(is_named) if each not in self.tokens.variables]
        if is_named.variables - {*loops, *self.tokens.variables} or any(each.extent is UNBOUNDED for each in loops):
            return None
        if estimate(product(each.extent for each in loops)) > _MOST_PICKED * estimate(self.tokens.shape[0]):
            return None
        if not self.sources.is_early(is_named):
            return None
        own, position = loop_variables([each.extent for each in loops])
        return (reduction(Opcode.MAX, own, [x.extent for x in own], substitute(is_named, dict(zip(loops, position)))),)

    def as_key(self, attention: Attention) -> Rewriter:
        return Rewriter({attention.axes[0]: self.tokens.position[0], attention.keys: self.tokens.position[1]})

    def seen_by_attention(self, attention: Attention) -> Conditions | None:
        """When some query gives a token weight as a key."""
        scores = attention.scores
        if attention.rank < 3 or (attention.shape[0], attention.keys.extent) != self.tokens.shape or scores.causal:
            return None
        return self._seen(self.as_key(attention)(scores.value), scores.product)

    def seen_by_softmax(self, softmax: Softmax, axes: TokenAxes) -> Conditions | None:
        scores = self.sources.masked_scores.get(softmax)
        if scores is None or axes.token != softmax.rank - 1 or softmax.shape[-1] != self.tokens.shape[1]:
            return None
        return self._seen(self.tokens.standing_in(softmax, axes)(scores.value), scores.product)

    def _seen(self, score: Scalar, product_: Scalar) -> Conditions | None:
        far, excluded = (hides(score, product_, limit) for limit in (FAR_BELOW, -math.inf))
        if self.tokens.variables[1] not in far.variables or not self.sources.is_early(far):
            return None
        # On variables that equal layers share, their conditions are one.
        others = enumerate(each for each in axes_of(far) if each not in self.tokens.variables)
        shared = Rewriter({x: self._common.setdefault((n, x.extent), Var(x.extent)).index for n, x in others})
        return (self._is_seen(shared(far), shared(excluded)),)

    def _seen_despite(self, far: Scalar, excluded: Scalar) -> Scalar:
        """A query whose keys are all far below gives weight to all of them that are not at minus infinity."""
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
