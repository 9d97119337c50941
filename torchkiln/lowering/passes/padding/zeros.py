"""From the arguments forwards: the tensors that are zero at all tokens but some, as a backward pass's are.

Zero times anything counts as zero.
"""

from __future__ import annotations

from collections import defaultdict

from torchkiln.lowering.ir.attention import Attention, AttentionGradients, Softmax
from torchkiln.lowering.ir.forms import Scattering
from torchkiln.lowering.ir.known import is_all_zeros
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import Rewriter
from torchkiln.lowering.ir.scalar import Scalar, loop_variables
from torchkiln.lowering.ir.tensor import Computed, Tensor, as_position, tensor_of
from torchkiln.lowering.passes.padding.masks import Masks
from torchkiln.lowering.passes.padding.tokens import Conditions, TokenAxes


def joined(*parts: Conditions | None) -> Conditions | None:
    """All of them together, unless one is unknown."""
    return None if None in parts else tuple(dict.fromkeys(each for part in parts for each in part or ()))


class Zeros:
    def __init__(self, masks: Masks) -> None:
        self.masks, self.tokens = masks, masks.tokens
        # For each tensor and axes: it is zero at a token unless one of these holds.
        self.unless: dict[Tensor, dict[TokenAxes, Conditions]] = defaultdict(dict)
        self._known: dict[Scalar, Conditions | None] = {}
        for tensor in (node for node in masks.sources.graph.nodes if isinstance(node, Tensor)):
            for axes in self.tokens.candidates(tensor.shape):
                if (found := self._of_tensor(tensor, axes)) is not None:
                    self.unless[tensor][axes] = found

    def _of_tensor(self, tensor: Tensor, axes: TokenAxes) -> Conditions | None:
        if isinstance(tensor, AttentionGradients):
            is_usual = (axes.sequence or 1, axes.token) == (1, tensor.rank - 2) and axes.sequence != 0
            return joined(self.of_gradient(tensor), self.masks.seen_by_attention(tensor.forward)) if is_usual else None
        if isinstance(tensor, Softmax):
            return self.masks.seen_by_softmax(tensor, axes)
        if isinstance(tensor, Attention):
            return None
        if isinstance(tensor, Computed):
            return self.of(self.tokens.standing_in(tensor, axes)(tensor.body))
        form = tensor.producer and tensor.producer.form
        if not isinstance(form, Scattering) or not is_all_zeros(form.destination):
            return None
        written = as_position(form.place(*loop_variables(form.shape)[1]))
        return self.masks.picked(*self.tokens.token_at(written, axes))

    def as_query(self, attention: Attention) -> Rewriter | None:
        if (attention.shape[0], attention.shape[-2]) != self.tokens.shape:
            return None
        return Rewriter({attention.axes[0]: self.tokens.position[0], attention.axes[-2]: self.tokens.position[1]})

    def of_gradient(self, node: AttentionGradients) -> Conditions | None:
        """Of the gradient that attention's result gets."""
        as_query = self.as_query(node.forward)
        return self.of(as_query(node.gradient)) if as_query else None

    def of(self, value: Scalar) -> Conditions | None:
        """When `value`, which is on the tokens' variables, may be other than zero. None if that is unknown."""
        if value not in self._known:
            self._known[value] = self._derived(value)
        return self._known[value]

    def _derived(self, value: Scalar) -> Conditions | None:
        match value.op:
            case Opcode.CONST:
                return () if value.number == 0 else None
            case Opcode.LOAD:
                return self._of_load(value)
            case Opcode.NEG | Opcode.CAST | Opcode.DIV:
                return self.of(value.args[0])
            case Opcode.REDUCE if value.combiner is Opcode.ADD:
                return self.of(value.args[0])
            case Opcode.ADD | Opcode.SUB:
                return joined(*map(self.of, value.args))
            case Opcode.MUL:
                return self._of_product(*value.args)
            case Opcode.FMA:
                return joined(self._of_product(*value.args[:2]), self.of(value.args[2]))
            case Opcode.SELECT | Opcode.GUARD:
                condition, yes, no = value.args[0], *map(self.of, value.args[1:])
                if yes is None and no is not None:
                    yes = self.masks.of_the_token(condition)
                elif no is None and yes is not None:
                    no = self.masks.of_the_token(~condition)
                return joined(yes, no)
        return None

    def _of_load(self, load: Scalar) -> Conditions | None:
        tensor = tensor_of(load)
        found = next((each for axes, each in self.unless[tensor].items() if self.tokens.is_read_by(load, axes)), None)
        # A concatenation may hide the tokens' axes for a moment, as when gradients are stacked.
        if found is None and type(tensor) is Computed and tensor.body.op is Opcode.GUARD:
            return self.of(tensor.expanded(load.sizes))
        return found

    def _of_product(self, *factors: Scalar) -> Conditions | None:
        for factor in factors:
            if (found := self.of(factor)) is not None:
                return found
        return next(filter(None, map(self.masks.as_a_weight, factors)), None)
