"""Fake quantization, 8-bit floats, conv_tbc, and the gradient of max pooling for any indices."""

import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_matches_eager, assert_same, compiled
from torchkiln import aot

aten = torch.ops.aten
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def _rounded(x, scales, zeros):
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
        torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], -8, 7),
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7),
        torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.25, 1, -8, 7),
    )


def _grids():
    return torch.tensor([0.25, 0.03, 0.5]), torch.tensor([1, -2, 0], dtype=torch.int32)


def test_fake_quantization():
    x = torch.cat([torch.randn(20, 3), torch.arange(-12, 12).view(8, 3) / 8])  # with ties
    run = assert_matches_eager(_rounded, x, *_grids())
    with pytest.raises(torchkiln.ExecutionError, match="zero point"):
        run(x, _grids()[0], torch.tensor([1, 9, 0], dtype=torch.int32))


def test_gradients_of_fake_quantization_and_conv_tbc():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.x, self.weight, self.bias = (nn.Parameter(torch.randn(shape)) for shape in [(7, 3, 4), (3, 4, 5), 5])

        def forward(self, scales, zeros):
            rounded = sum(each.sin().sum() for each in _rounded(self.x, scales, zeros))
            return rounded + torch.conv_tbc(self.x, self.weight, self.bias, 2).square().mean()

    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = torchkiln.load(aot.export_training(model, *_grids(), optimizer=optimizer, evaluate=False).compile())
    loss = model(*_grids())
    loss.backward()
    ours, gradients = trainer.gradients(*_grids())
    assert_same(ours, loss)
    assert_same(dict(gradients), {name: each.grad for name, each in model.named_parameters()})


@pytest.mark.parametrize("tuned", [True, False])
def test_every_float8_and_every_half_that_rounds_to_one(tuned):
    def casts(halves, *narrow):
        return [halves.float().to(dtype) for dtype in FLOAT8], [each.float() for each in narrow]

    halves = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.float16)
    halves = torch.cat([halves[~halves.isnan()].float(), torch.tensor([1e5, -1e30, float("nan"), 464.01, 1e-30])])
    args = halves, *(torch.arange(256).to(torch.uint8).view(dtype) for dtype in FLOAT8)
    (rounded, widened), expected = compiled(casts, *args, tuned=tuned)(*args), casts(*args)
    assert [each.dtype for each in rounded] == FLOAT8
    assert_same([each.view(torch.uint8) for each in rounded], [each.view(torch.uint8) for each in expected[0]])
    assert_same(widened, expected[1], rtol=0, atol=0)


def test_the_gradient_of_max_pooling_follows_indices_outside_their_window():
    def gradients(gradient, x, indices):
        return (
            aten.max_pool2d_with_indices_backward(gradient, x, [2, 2], [2, 2], [0, 0], [1, 1], False, indices),
            aten.adaptive_max_pool2d_backward(gradient, x, indices),
        )

    args = torch.randn(2, 3, 2, 3), torch.randn(2, 3, 4, 6), torch.randint(24, (2, 3, 2, 3))
    run = assert_matches_eager(gradients, *args, portable=True)
    with pytest.raises(IndexError, match="pooling index"):
        run(*args[:2], args[2] + 24)
