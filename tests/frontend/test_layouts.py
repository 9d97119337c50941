"""Programs whose results depend on how an argument lies in memory."""

import pytest
import torch

from tests.support import assert_same, compiled
from torchkiln import aot
from torchkiln.errors import ArgumentError, UnsupportedError


def guarded(function, *examples, **options):
    return [guard.input for guard in aot.export(function, *examples, **options).signature.methods[0].layouts]


def test_an_offset_counts_from_the_start_of_the_storage():
    x = torch.arange(20.0)[4:12]
    run = compiled(lambda x: x.as_strided((3,), (1,), 4), x)
    assert_same(run(x), torch.tensor([4.0, 5, 6]))
    with pytest.raises(ArgumentError, match="as_strided at .*test_layouts.py"):
        run(x.clone())
    for offset in (0, 10):
        with pytest.raises(UnsupportedError, match="outside of the tensor"):
            aot.export(lambda x, offset=offset: x.as_strided((3,), (1,), offset), x, verify=False)


def test_a_diagonal_is_filled_in_any_layout():
    def function(x, tall, cube):
        return x.fill_diagonal_(7), (tall + 1).fill_diagonal_(2, wrap=True), cube.clone().fill_diagonal_(3)

    others = torch.randn(7, 3), torch.randn(2, 2, 2)
    run = compiled(function, torch.randn(5, 6)[1:4, 2:], *others)
    for take in (lambda base: base[1:4, 2:], lambda base: base[:4, :3].t()):
        ours, theirs = torch.ones(5, 6), torch.ones(5, 6)
        assert_same((run(take(ours), *others), ours), (function(take(theirs), *others), theirs))


@pytest.mark.parametrize("strict", [False, True])
def test_a_change_after_contiguous_reaches_only_a_contiguous_argument(strict):
    def function(x):
        return x.contiguous().mul_(2) + 0

    run, x = compiled(function, torch.ones(3, 3), strict_export=strict), torch.ones(3, 3)
    with pytest.raises(ArgumentError, match="layout"):
        run(x.t())
    assert_same((run(x), x), (torch.full((3, 3), 2.0),) * 2)


def test_an_example_with_gaps_is_traced_with_them():
    base = torch.ones(3, 4)
    run = compiled(lambda x: x.contiguous().mul_(2), base[:, :2])
    assert_same((run(base[:, :2]), base), (torch.full((3, 2), 2.0), torch.ones(3, 4)))


def test_only_what_depends_on_a_layout_is_guarded():
    def through_reshape(a, b):
        h = a * 2
        h.reshape(-1).add_(b.sum())
        return h

    def unobserved(a, b):
        a = a if a.is_contiguous() else a.contiguous()
        return (a * 2).flatten().relu_(), b.view(-1).add_(1), (a @ a).as_strided((2,), (3,))

    x = torch.randn(3, 3)
    assert guarded(through_reshape, x, x) == [0]
    assert guarded(lambda a, b: (a + 1, (b * 2).as_strided((2, 2), (1, 2))), x, x) == [1]
    assert guarded(lambda a, b: a * b.stride(0), x, x) == [1]
    assert guarded(unobserved, x, x) == []
