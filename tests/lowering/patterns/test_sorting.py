"""Sorting, searching and scans, against eager."""

import pytest
import torch
from torch.export import Dim

from tests.support import assert_matches_eager


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.int64])
def test_sorting_is_stable_and_puts_nan_last(dtype):
    def sorts(x):
        return (
            x.sort(stable=True),
            x.sort(dim=0, descending=True, stable=True),
            x.topk(5).values,
            x.topk(60, largest=False).values,
            x.kthvalue(7).values,
            x.median(1),
            x.nanmedian(1, keepdim=True),
            x[1:].median(),
            x[0, 0].sort(),
            x[:, :0].sort(),
        )

    x = torch.randint(-100, 100, (3, 77)).to(dtype)
    if dtype.is_floating_point:
        x[0, 3:9] = torch.tensor([torch.nan, torch.inf, -0.0, 0.0, -torch.nan, -torch.inf])
    assert_matches_eager(sorts, x)


def test_sorting_and_searching_lines_of_any_length():
    def sorts(x, wanted):
        table = x.sort().values
        return (
            x.argsort(descending=True),
            x.topk(2),
            torch.searchsorted(table, wanted),
            torch.searchsorted(x, x, right=True, sorter=x.argsort()),
            torch.bucketize(wanted.long(), table[0], out_int32=True),
            (x * 2).round().mode().values,
            x.quantile(0.3, dim=1),
        )

    wanted = torch.tensor([[0.1, torch.inf, -9.0], [0.0, 1.0, -1.0]]).clamp(max=50)
    more = [(torch.randn(2, length), wanted) for length in (2, 3, 64, 1025)]
    dynamic = {1: Dim.DYNAMIC}, None
    assert_matches_eager(sorts, torch.randn(2, 30), wanted, dynamic_shapes=dynamic, more_args=more, portable=True)


def test_scans():
    def scans(x, long):
        z = torch.complex(x[1], x[2])
        return x.cumsum(0), x.cumprod(1), x.cummax(1), x.cummin(0), x.logcumsumexp(1), z.cumprod(0), long.cumsum(0)

    x = torch.randn(3, 9)
    x[0, :2], x[0, 5] = -torch.inf, torch.nan
    assert_matches_eager(scans, x, torch.full((200_000,), 0.1))
