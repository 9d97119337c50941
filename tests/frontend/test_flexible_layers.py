"""Deformable convolutions and `flex_attention`."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torchvision.ops import deform_conv2d

from tests.frontend.test_gradients import assert_gradients_match
from tests.support import assert_matches_eager, products_of

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


class Deformable(nn.Module):
    def __init__(self):
        super().__init__()
        self.steer, self.strided = nn.Conv2d(4, 27, 3, padding=1), nn.Conv2d(4, 24, (3, 2), (2, 1), (0, 1), (1, 2))
        self.weight, self.grouped = nn.Parameter(torch.randn(6, 4, 3, 3)), nn.Parameter(torch.randn(4, 1, 3, 2))
        self.bias = nn.Parameter(torch.randn(6))

    def forward(self, x):
        steering = 4 * self.steer(x)
        return (
            deform_conv2d(x, steering[:, :18], self.weight, self.bias, padding=1, mask=steering[:, 18:].sigmoid()),
            deform_conv2d(x, self.strided(x), self.grouped, None, (2, 1), (0, 1), (1, 2)),
        )


def test_deformable_convolutions():
    # In f64, because an offset's rounding moves a sample across the slope between two pixels.
    x, other = torch.randn(2, 4, 6, 7).double(), torch.randn(1, 4, 6, 5).double()
    sizes = {0: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    assert_matches_eager(Deformable().double().eval(), x, dynamic_shapes=(sizes,), more_args=[(other,)])


def test_gradients_of_deformable_convolutions():
    def convolve(x, offset, weight, bias, mask):
        whole = offset + (offset.round() - offset).detach() * (offset > 0)  # as where training starts, on the pixels
        return deform_conv2d(x, whole, weight, bias, padding=1, mask=mask)

    assert_gradients_match(convolve, (2, 4, 3, 4), (2, 16, 4, 5), (6, 2, 2, 2), (6,), (2, 8, 4, 5))


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes, self.project = nn.Parameter(torch.rand(4, 3)), nn.Linear(16, 16)
        self.window = create_block_mask(lambda b, h, i, j: (j < i) & (i - j < 4), None, None, 9, 9, device="cpu")

    def forward(self, q, k, v, documents):
        def penalty(score, b, h, i, j):
            return 5 * (score / 5).tanh() - self.slopes[h].sum() * (i - j).abs().float()

        def same_document(b, h, i, j):
            return documents[b, i] == documents[b, j]

        apart = create_block_mask(same_document, len(q), None, 9, 9, device="cpu")
        result, aux = flex_attention(q, k, v, block_mask=apart, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return flex_attention(self.project(q), k, v, penalty, self.window, 0.3, enable_gqa=True), result, aux.lse


def test_flex_attention_with_masks_grouped_heads_and_captured_tensors():
    def arguments():
        return torch.randn(2, 4, 9, 16), torch.randn(2, 2, 9, 16), torch.randn(2, 2, 9, 8), torch.randint(3, (2, 9))

    assert_matches_eager(Flexible().eval(), *arguments(), more_args=[arguments()])


def test_flex_attention_is_one_kernel_for_any_length():
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score - 0.1 * (i - j).abs())

    sizes = ({0: Dim.AUTO, 2: Dim.AUTO},) * 3
    run = assert_matches_eager(
        attend, *torch.randn(3, 2, 2, 40, 16), dynamic_shapes=sizes, more_args=[tuple(torch.randn(3, 1, 2, 7, 16))]
    )
    assert [kind for kind, _ in products_of(run.artifact)] == ["attention"]
