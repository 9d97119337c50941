"""torchvision's operators for boxes, against eager."""

import pytest
import torch
from torch.export import Dim

from tests.support import assert_matches_eager, compiled
from torchkiln.errors import IndexOutOfRangeError

ops = pytest.importorskip("torchvision.ops")


def boxes(count):
    corners = torch.rand(count, 2) * 20 - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 12], 1)


def test_nms_of_any_number_of_boxes():
    count = Dim("count")
    assert_matches_eager(
        lambda found, scores: ops.nms(found, scores, 0.3),
        boxes(50),
        torch.rand(50),
        dynamic_shapes=({0: count}, {0: count}),
        more_args=[(boxes(n), torch.rand(n)) for n in (0, 1, 333)],
    )


def test_roi_align():
    def align(x, regions):
        return ops.roi_align(x, regions, (3, 2), 0.5), ops.roi_align(x, regions, 2, 0.7, sampling_ratio=2, aligned=True)

    x, regions = torch.randn(2, 11, 9, 10), torch.cat([torch.randint(0, 2, (8, 1)), boxes(8)], 1)
    assert_matches_eager(align, x, regions, portable=True)
    with pytest.raises(IndexOutOfRangeError, match="region's image"):
        compiled(align, x, regions)(x, regions + 2)


def test_roi_pool():
    regions = torch.cat([torch.randint(0, 2, (30, 1)), boxes(30)], 1)
    assert_matches_eager(lambda x, regions: ops.roi_pool(x, regions, (3, 2), 0.6), torch.randn(2, 3, 9, 10), regions)
