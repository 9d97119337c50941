"""Pooling, against eager."""

import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support import assert_matches_eager


def test_max_pooling_names_the_first_maximum_or_the_last_nan():
    def pools(x, small):
        return (
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, (2, 3), (2, 1), 1, dilation=2, ceil_mode=True, return_indices=True),
            F.max_pool1d(x[0], 4, 3, 2, ceil_mode=True),
            F.max_pool3d(x, 2, return_indices=True),
            F.adaptive_max_pool2d(x, (4, 11), return_indices=True),
            F.adaptive_max_pool1d(x[0], 1, return_indices=True),
            F.max_pool2d(small, 3, 1, 1, return_indices=True),
            F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
        )

    x = torch.randint(-3, 3, (2, 11, 7, 9)).float()
    x[0, 0, 1:3, 1], x[1, 1] = torch.nan, -torch.inf
    assert_matches_eager(pools, x, torch.randint(-128, 0, (3, 4, 5), dtype=torch.int8), portable=True)


def test_average_pooling():
    def pools(x, whole):
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, (2, 3), divisor_override=5),
            F.avg_pool1d(x[0], 4, 3, 2, ceil_mode=True),
            F.avg_pool3d(x, (3, 2, 2), 2, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x.half(), (3, 13)),
            F.adaptive_avg_pool3d(x, (1, None, 3)),
            F.avg_pool2d(whole, 2, 1, 1),
        )

    assert_matches_eager(pools, torch.randn(2, 11, 7, 9), torch.randint(-50, 50, (2, 4, 5)), portable=True)


def test_fractional_pooling():
    def pools(x, samples):
        return (
            F.fractional_max_pool2d(x, (2, 3), (5, 4), return_indices=True, _random_samples=samples[..., :2]),
            F.fractional_max_pool3d(x[:, None], 2, (2, 3, 4), return_indices=True, _random_samples=samples[:, :1]),
        )

    assert_matches_eager(pools, torch.randn(2, 5, 9, 8), torch.rand(2, 5, 3))


def test_pooling_of_any_image_size():
    def pools(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, 2, 1, count_include_pad=False), F.adaptive_avg_pool2d(x, 3)

    assert_matches_eager(
        pools,
        torch.randn(2, 9, 12, 14),
        dynamic_shapes=({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),
        more_args=[(torch.randn(3, 9, 7, 23),), (torch.randn(2, 9, 6, 5),)],
    )
