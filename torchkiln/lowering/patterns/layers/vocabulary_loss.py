"""The cross-entropy of a wide linear layer, without its logits.

The product's epilogue stores each logit's exponential, and only for the rows whose label counts. After one sum over
each row, that buffer is the logits' gradient but for a factor in each row, so the backward products read it as it is.
"""

from __future__ import annotations

import functools
import math

from torchkiln.lowering.functions.exponential import exp, log, softmax_exp
from torchkiln.lowering.ir.backend import is_portable
from torchkiln.lowering.ir.dtypes import bool_, float32, int64
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import contract
from torchkiln.lowering.ir.program import checked_indices, current_block
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar, guard, maximum, minimum, reduce, scalar, where
from torchkiln.lowering.ir.tensor import Tensor, compute, kept, size_from
from torchkiln.lowering.patterns.movement.scatter import scatter_into
from torchkiln.lowering.patterns.movement.selection import count_true, true_places
from torchkiln.lowering.patterns.statistics.normalization import softmax
from torchkiln.lowering.registry import Op, pattern

_LARGEST_EXPONENT = 30.0  # A larger one is stored as its negative, and its row is then scaled down.
_ROUNDING = 2.0**-16  # of the terms' magnitudes: more than two orders of summing them differ by


class _Softmax:
    """Over the listed rows: their `losses`, and `slopes`, which times `scales` are the losses' by the logits."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: Size) -> None:
        self.weight, self.bias, (rows, features) = weight, bias, hidden.shape
        self.counts = compute([rows], bool_, lambda row: labels.at(row).ne(ignored))
        counted = compute([rows], int64, lambda row: where(self.counts.at(row), labels.at(row), 0))
        classes = checked_indices(counted, weight.shape[0], what="a class label")
        # This choice shows the pass that skips padding which rows are read.
        read = compute(hidden.shape, float32, lambda row, k: where(self.counts.at(row), hidden.at(row, k), 0.0))
        self._list_rows(rows)
        self.labels = kept(compute(self.rows.shape, int64, lambda i: classes.at(self.rows.at(i))))
        self.hidden = kept(compute([*self.rows.shape, features], float32, lambda i, k: read.at(self.rows.at(i), k)))
        shape = [*self.rows.shape, weight.shape[0]]
        products = contract(shape, float32, [features], lambda at, k: (self.hidden.at(at[0], *k), weight.at(at[1], *k)))
        logits = compute(shape, float32, lambda i, j: products.at(i, j) + bias.at(j)) if bias else products
        (self._plainly if is_portable() else self._from_exponentials)(logits)

    def _list_rows(self, count: Size) -> None:
        """`rows` has the row at each place of the list, and `places` the place of each row that counts."""
        self.rows = self.places = compute([count], int64, lambda row: row)
        if not is_portable():
            self.rows = true_places(self.counts, size_from(count_true(self.counts), at_most=count))
            blank = compute([count], int64, lambda _: 0)
            self.places = scatter_into(blank, self.rows.shape, [0], lambda i: [self.rows.at(i)], scalar)

    def _plainly(self, logits: Tensor) -> None:
        logs = softmax(Op("aten._log_softmax", "default", (logits.shape,), (float32,)), logits, 1)
        self.losses = compute(self.rows.shape, float32, lambda i: -logs.at(i, self.labels.at(i)))
        self.scales = compute(self.rows.shape, float32, lambda _: 1)
        self.slopes = compute(
            logs.shape, float32, lambda i, j: exp(logs.at(i, j)) - self.labels.at(i).eq(j).to(float32)
        )

    def _just_below_its_label(self, i: Size) -> Scalar:
        """A row's logits count from here, so that their exponentials' sum is at least 1."""

        def term(k: Size) -> Scalar:
            exact = self.hidden.at(i, k) * self.weight.at(self.labels.at(i), k)
            return exact - abs(exact) * _ROUNDING

        bias = self.bias.at(self.labels.at(i)) if self.bias else scalar(0, float32)
        return reduce(Opcode.ADD, self.hidden.shape[1:], term) + where(abs(bias) < math.inf, bias, 0.0)

    def _from_exponentials(self, logits: Tensor) -> None:
        (count, classes), origins = logits.shape, kept(compute(self.rows.shape, float32, self._just_below_its_label))

        def encoded(i: Size, j: Size) -> Scalar:
            exponent = logits.at(i, j) - origins.at(i)
            return where(exponent <= _LARGEST_EXPONENT, softmax_exp(minimum(exponent, _LARGEST_EXPONENT)), -exponent)

        def plain_total(i: Size) -> Scalar:
            return reduce(Opcode.ADD, [classes], lambda j: where(stored.at(i, j) < 0, math.inf, stored.at(i, j)))

        stored = compute(logits.shape, float32, encoded)
        totals = kept(compute([count], float32, plain_total))
        with Routine([count]) as routine:
            (i,), self.slopes = routine.position, routine.output(stored.shape, float32, initial=stored)
            self.losses, self.scales = (routine.output([count], float32) for _ in range(2))
            label = i, self.labels.at(i)
            own = routine.read(self.slopes, *label)
            total, top = routine.variable(totals.at(i)), routine.variable(scalar(0, float32))
            with routine.when(total.get().eq(math.inf)):
                with routine.loop(classes) as j:
                    top.set(maximum(top.get(), -routine.read(self.slopes, i, j)))
                shift = top.get()
                with routine.loop(classes, independent=True) as j:
                    old = routine.read(self.slopes, i, j)
                    routine.write(self.slopes, [i, j], softmax_exp(where(old < 0, -old, log(abs(old))) - shift))
                total.set(routine.bind(reduce(Opcode.ADD, [classes], functools.partial(self.slopes.at, i))))
            routine.write(self.losses, [i], log(total.get()) + (top.get() - where(own < 0, -own, log(abs(own)))))
            routine.write(self.scales, [i], 1 / total.get())
            routine.write(self.slopes, label, routine.read(self.slopes, *label) - total.get())

    def unlisted(self, listed: Tensor) -> Tensor:
        """With a row of zeros for each label that does not count."""

        def element(row: Size, *rest: Size) -> Scalar:
            return guard(self.counts.at(row), listed.at(self.places.at(row), *rest), 0.0)

        return compute([*self.counts.shape, *listed.shape[1:]], float32, element)


def _softmax_of(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: Size) -> _Softmax:
    """The loss and its gradients share one."""
    shared, key = current_block.get().shared, (_Softmax, hidden, weight, bias, labels, ignored)
    if key not in shared:
        shared[key] = _Softmax(*key[1:])
    return shared[key]


@pattern("torchkiln.vocabulary_loss")
def vocabulary_loss(
    op: Op, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: Size
) -> Tensor:
    found = _softmax_of(hidden, weight, bias, labels, ignored)
    return found.unlisted(found.losses)


@pattern("torchkiln.vocabulary_gradients")
def vocabulary_gradients(
    op: Op, gradient: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignored: Size
) -> list[Tensor]:
    found = _softmax_of(hidden, weight, bias, labels, ignored)
    slopes, listed, rows = found.slopes, found.hidden.shape, found.rows.shape

    def factor(i: Size) -> Scalar:
        row = found.rows.at(i)
        return where(found.counts.at(row), gradient.at(row) * found.scales.at(i), 0.0)

    factors = kept(compute(rows, float32, factor))
    sums = contract(listed, float32, weight.shape[:1], lambda at, j: (slopes.at(at[0], *j), weight.at(*j, at[1])))
    scaled = compute(listed, float32, lambda i, k: found.hidden.at(i, k) * factors.at(i))
    return [
        found.unlisted(compute(listed, float32, lambda i, k: sums.at(i, k) * factors.at(i))),
        contract(weight.shape, float32, rows, lambda at, i: (slopes.at(*i, at[0]), scaled.at(*i, at[1]))),
        compute(
            weight.shape[:1], float32, lambda j: reduce(Opcode.ADD, rows, lambda i: slopes.at(i, j) * factors.at(i))
        ),
    ]
