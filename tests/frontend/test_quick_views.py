"""Our own rules for views without data, against eager at other sizes than the example's."""

import random

import pytest
import sympy
import torch

from torchkiln.frontend import export_internals, quick_views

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
