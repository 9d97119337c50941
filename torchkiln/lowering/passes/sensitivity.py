"""Finds the products whose errors below rounding a later op would make large, such as a comparison or a divisor.

Two shortcuts make such errors. Winograd's transforms turn an exact zero into noise, and a product's kernel flushes
denormal numbers, on which some CPUs are a hundred times slower. The products that are found here take neither.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from enum import Flag, auto

from torchkiln.lowering.ir.attention import Attention
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.program import Branch, Check
from torchkiln.lowering.ir.rewrite import loads_in, walk
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Computed, Constant, Node, Tensor, tensor_of
from torchkiln.lowering.passes.graph import Graph

# Ops with float results that jump, or have no bound, near zero or a whole number. Any op that makes an integer or a
# truth value of a float jumps too.
_MAGNIFYING = re.compile(
    r"\.(floor|ceil|round|trunc|frac|sign|sgn|copysign|threshold|remainder|fmod|floor_divide|angle|atan2"
    r"|reciprocal|r?sqrt|log|log2|log10|lgamma|digamma|frexp|\w*quantize_per_\w+)\b"
)
_POWER, _QUOTIENT = re.compile(r"\.pow\b"), re.compile(r"\.(div|true_divide|addcdiv)\b")
_INDIFFERENT = re.compile(r"\.(isnan|isinf|isfinite)\b")
_NORMALIZING = re.compile(r"\.\w*(batch|group|layer)_norm")  # Their epsilon is far above both kinds of error.
_SCALING = (Opcode.MUL, Opcode.DIV, Opcode.FMA)


class Need(Flag):
    """What the readers of a tensor depend on."""

    NOTHING = 0
    EXACT_VALUES = auto()  # It is magnified before it has been through any sum.
    EXACT_ZEROS = auto()  # It is magnified before a bias has been added to it.
    DENORMALS = auto()  # It is magnified, or scaled into a result, before it has been through any product.
    IS_RESULT = auto()  # It is only moved and added on its way to a result.


_MAGNIFIED = Need.EXACT_VALUES | Need.EXACT_ZEROS | Need.DENORMALS


class Sensitivity:
    def __init__(self, graph: Graph, results: Collection[Node]) -> None:
        self._graph = graph
        self._needs: dict[Node, Need] = defaultdict(lambda: Need.NOTHING, dict.fromkeys(results, Need.IS_RESULT))
        self.magnifiers: set[Node] = set()
        for node in reversed(graph.nodes):
            passed, magnified = self._passed_on(node), set(self._magnified_by(node))
            for operand in graph.operands[node]:
                self._needs[operand] |= _MAGNIFIED if operand in magnified else passed
            if magnified:
                self.magnifiers.add(node)

    def needs_exact_sums(self, product: Node) -> bool:
        return bool(self._needs[product] & (Need.EXACT_VALUES | Need.EXACT_ZEROS))

    def needs_denormals(self, product: Node) -> bool:
        return Need.DENORMALS in self._needs[product]

    def _passed_on(self, node: Node) -> Need:
        need = self._needs[node]
        if isinstance(node, Branch):  # Its blocks' own readers are not followed.
            return _MAGNIFIED
        if not need or _NORMALIZING.search(node.origin.op):
            return Need.NOTHING
        if isinstance(node, Contraction | Attention):
            return need & Need.EXACT_ZEROS
        values = list(walk(self._graph.expressions(node)))
        if Need.IS_RESULT in need and any(value.op in _SCALING and value.dtype.is_float for value in values):
            need |= Need.DENORMALS
        if any(value.op is Opcode.REDUCE and value.combiner is Opcode.ADD for value in values):
            need &= ~Need.EXACT_VALUES
        if isinstance(node, Computed) and _adds_a_bias(node.body):
            need &= ~Need.EXACT_ZEROS
        return need

    def _magnified_by(self, node: Node) -> Iterator[Node]:
        op, values = node.origin.op, self._graph.expressions(node)
        if isinstance(node, Check | Branch) or _INDIFFERENT.search(op):
            return
        outputs = [node] if isinstance(node, Tensor) else getattr(node, "outputs", ())
        if _MAGNIFYING.search(op) or not all(output.dtype.is_float for output in outputs):
            magnified = values
        elif _POWER.search(op) or _QUOTIENT.search(op):
            inner = list(walk(values))
            rounds = any(value.op in (Opcode.FLOOR, Opcode.TRUNC, Opcode.SQRT) for value in inner)
            magnified = values if rounds else [value.args[1] for value in inner if value.op is Opcode.DIV]
        else:
            return
        yield from (tensor_of(load) for load in loads_in(magnified) if load.dtype.is_float)


def _adds_a_bias(body: Scalar) -> bool:
    """A bias is a vector of weights. One of zeros, as in an untrained model, leaves zeros as they are."""
    while body.op is Opcode.CAST:
        body = body.args[0]
    for term in body.args if body.op is Opcode.ADD else ():
        tensors = [tensor_of(load) for load in loads_in([term])]
        if tensors and all(each.rank == 1 and (each.is_frozen or each.is_state) for each in tensors):
            return any(not isinstance(each, Constant) or each.array.any() for each in tensors)
    return False
