"""Our own rules for results without data, against eager at other sizes than the example's."""

import random

import pytest
import sympy
import torch

from torchkiln.frontend import export_internals, quick_shapes, quick_views

aten = torch.ops.aten


def _call(pick, shape):
    """An op and its arguments after the first. Many are wrong for the tensor."""

    def axis():
        return pick.randint(-len(shape) - 1, len(shape))

    def bound():
        return pick.choice([None, 0, 1, 3, -1, -2, 9, 2**63 - 1])

    sizes, at = list(shape), pick.randrange(len(shape))
    merged = [*sizes[:at], sizes[at - 1] * sizes[at], *sizes[at + 1 :]]
    del merged[at - 1]
    return pick.choice(
        [
            (aten.permute.default, [pick.sample(range(-len(shape), 0), len(shape))]),
            (aten.transpose.int, [axis(), axis()]),
            (aten.unsqueeze.default, [axis()]),
            (aten.expand.default, [[pick.choice([-1, size, size, size, 5, shape[0]]) for size in shape]]),
            (aten.select.int, [axis(), pick.randint(-5, 5)]),
            (aten.slice.Tensor, [axis(), bound(), bound(), pick.randint(0, 2)]),
            (aten.view.default, [pick.choice([merged, [*sizes[:at], -1], [*sizes[:at], -1, 2], [-1, *sizes[at:]]])]),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_rule_agrees_with_eager_wherever_it_answers(seed):
    pick, answered = random.Random(seed), set()
    mode = export_internals.new_fake_mode()
    first = export_internals.fake_input(mode, "x", torch.empty(3, 4, 1, 7, 6), (0, 3), None)
    values = {first.shape[0].node.expr: sympy.Integer(5), first.shape[3].node.expr: sympy.Integer(2)}

    def concrete(size):
        if isinstance(size, list | tuple):
            return list(map(concrete, size))
        return int(size.node.expr.xreplace(values)) if isinstance(size, torch.SymInt) else size

    for _ in range(60):
        fake, real = first, torch.arange(240.0).view(5, 4, 1, 2, 6)
        for _ in range(4):
            op, arguments = _call(pick, fake.shape)
            if (view := quick_views.view_of(op, [fake, *arguments], {})) is not None and view.dim():
                fake, real = view, op(real, *concrete(arguments))
                geometry = [fake.shape, fake.stride(), fake.storage_offset()]
                assert real.shape == tuple(concrete(fake.shape)), (op, arguments)
                assert torch.equal(real, real.as_strided(*concrete(geometry))), (op, arguments)
                answered.add(op)
    assert len(answered) == 7


@pytest.mark.parametrize(
    "op, arguments",
    [
        (aten.cat.default, lambda x, column: [[x, column.expand(-1, 2, -1).contiguous(), x], -2]),
        (aten.mul.Tensor, lambda x, column: [column, x]),
        (aten.mean.dim, lambda x, column: [x, [-1, 0], True]),
        (aten.sum.dim_IntList, lambda x, column: [x, [1]]),
    ],
)
def test_a_new_tensor_is_laid_out_as_eagers(op, arguments):
    x, mode = torch.empty(3, 4, 5), export_internals.new_fake_mode()
    fake = export_internals.fake_input(mode, "x", x, (0, 2), None)
    with mode:
        given = arguments(fake, fake.new_empty(fake.shape[0], 1, fake.shape[2]))
    ours, eagers = quick_shapes.result_of_op(op, given, {}), op(*arguments(x, torch.empty(3, 1, 5)))
    assert [*map(int, ours.shape + ours.stride())] == [*eagers.shape, *eagers.stride()]
