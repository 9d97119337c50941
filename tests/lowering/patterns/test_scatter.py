"""Writing at indices, selecting by masks, and counting, against eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support import assert_matches_eager, assert_same, compiled
from torchkiln.errors import ExecutionError, IndexOutOfRangeError


def test_index_put_in_each_form():
    def puts(x, rows, columns, mask):
        masked, columned, paired, listed = x.clone(), x.clone(), x.clone(), x.clone()
        masked[mask] = 7.0
        columned[:, columns] = x[:, :3] * 2
        paired[rows, :, columns] = x[0, :, 0]
        listed[mask] = x[mask] * 3
        return masked, columned, paired, listed, x.index_put((rows, columns), x[0, 0], accumulate=True)

    x, rows, columns = torch.randn(4, 5, 19), torch.tensor([3, -1, 0]), torch.tensor([2, -4, 0])
    masks = torch.rand(4, 5) < 0.5, torch.zeros(4, 5, dtype=torch.bool)
    more = [(x, rows, torch.tensor([1, 1, 1]), masks[1])]
    assert_matches_eager(puts, x, rows, columns, masks[0], more_args=more, portable=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_scatter_and_index_reductions(dtype):
    def scatters(x, index, source):
        line = index[:, 0]
        return (
            [
                x.scatter_reduce(0, index, source, how, include_self=how == "sum")
                for how in ("sum", "prod", "mean", "amin")
            ],
            x.scatter(1, index[:4], 3),
            x.scatter_add(-1, index[:4, :2], source),
            x.index_add(0, line, source, alpha=2),
            x.index_reduce(0, line, source, "amax", include_self=False),
            x.index_fill(1, -line, 9),
            x.put(index, source, accumulate=True),
            x.masked_scatter(x > 0, source),
            x[0, 0].scatter(0, index[0, 0] * 0, source[0, 0]),
            x.scatter(0, index[:0], source[:0]),
        )

    x, source = (torch.randn(4, 11) * 4).to(dtype), (torch.randn(6, 11) * 3).to(dtype)
    assert_matches_eager(scatters, x, torch.randint(0, 4, (6, 11)), source)


def test_a_bad_index_raises_and_leaves_the_module_usable():
    def writes(x, put, copied, scattered):
        return x.index_put((put,), x[0]), x.index_copy(0, copied, x[:1]), x[0].scatter(0, scattered, 1.0)

    x, good = torch.randn(3, 256), [torch.tensor([1])] * 3
    run = compiled(writes, x, *good)
    for place, bad in [(0, 3), (0, -4), (1, -1), (2, 256), (2, 1 << 40)]:
        with pytest.raises(IndexOutOfRangeError):
            run(x, *good[:place], torch.tensor([bad]), *good[place + 1 :])
    assert_same(run(x, *good), writes(x, *good))


def test_results_whose_size_depends_on_data():
    def selections(x):
        return (
            x.nonzero(),
            x.masked_select(x[0] > 1),
            x[0].masked_select(x > 0),
            x[:, x[0] > 0],
            torch.nonzero_static(x, size=7),
            x.unique(return_inverse=True, return_counts=True),
            (x > 1).long().unique(dim=0, return_inverse=True, return_counts=True),
            x.unique_consecutive(return_counts=True),
            x[0].repeat_interleave(x[1]),
            x.flatten().bincount(minlength=2),
            x[0].bincount(x[1].double()),
        )

    more = [(torch.zeros(2, 3, dtype=torch.int64),), (torch.randint(1, 900, (40, 3)),)]
    assert_matches_eager(
        selections, torch.randint(0, 4, (9, 3)), dynamic_shapes=({0: Dim("rows", min=2)},), more_args=more
    )


def test_negative_counts_raise():
    run = compiled(lambda a, b: (a.bincount(), torch.repeat_interleave(b)), torch.tensor([1, 2]), torch.tensor([1, 2]))
    with pytest.raises(ExecutionError, match="not negative"):
        run(torch.tensor([1, -2]), torch.tensor([1, 2]))
    with pytest.raises(ExecutionError, match="cannot be negative"):
        run(torch.tensor([1, 2]), torch.tensor([1, -2]))


def test_bags_and_histograms():
    def bags(table, tokens, offsets):
        return (
            [F.embedding_bag(tokens, table, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")],
            F.embedding_bag(tokens, table, offsets, mode="sum", per_sample_weights=table[0, :8]),
            F.embedding_bag(tokens.view(2, 4), table),
            torch.segment_reduce(table[:5], "max", offsets=offsets),
            torch.histc(table, 7),
            torch.histc(table, 4, -1, 1),
        )

    assert_matches_eager(
        bags, torch.randn(6, 13), torch.tensor([1, 2, 2, 5, 0, 3, 3, 4]), torch.tensor([0, 1, 1, 3, 5])
    )
