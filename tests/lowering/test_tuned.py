"""The tuned kernels against eager and the portable linalg, with each CPU family's tiles."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torchkiln
from conformance.kernel_cases import CASES, Each
from tests.support import assert_matches_eager, assert_same, compiled
from torchkiln import aot

# Sums of up to 5000 terms of size 1, in another order than eager's.
SUMS = {"atol": 1e-4}


def kinds(model, *args):
    return {record.kind for record in aot.export(model, args=args).compile().metadata.kernels["main"]}


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_eager(name, family):
    model, args = CASES[name]()
    assert_matches_eager(model, *args, portable=family == "avx2" and name in ("convolutions", "products"), **SUMS)


def test_dynamic_images():
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(20, 40, 3, padding=1),
        nn.Conv2d(40, 40, 5, 2, 2, groups=40),
        nn.MaxPool2d(3, 1, 1),
        nn.ConvTranspose2d(40, 9, 3, 2),
    ).eval()
    sizes = [(1, 3, 9, 50), (5, 3, 31, 12), (0, 3, 16, 16)]
    shapes = ({0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    more = [(torch.randn(size),) for size in sizes]
    assert_matches_eager(model, torch.randn(2, 3, 64, 48), dynamic_shapes=shapes, more_args=more, **SUMS)


def test_changing_weights_with_dynamic_rows_and_depth():
    def product(x, w, v):
        return x @ w / 30, x[:, :20] @ v.T

    def arguments(rows, depth):
        return torch.randn(rows, depth), torch.randn(depth, 410), torch.randn(420, 20)

    shapes = ({0: Dim("rows"), 1: (depth := Dim("depth", min=21))}, {0: depth}, None)
    more = [arguments(*sizes) for sizes in [(1, 21), (1100, 23), (7, 1900), (0, 30)]]
    assert "pack" not in kinds(product, *arguments(30, 40))
    assert_matches_eager(product, *arguments(30, 40), dynamic_shapes=shapes, more_args=more, **SUMS)


def test_changing_weights_with_a_long_depth_go_in_parts():
    def product(x, w, v):
        return x @ w / 100, x @ v.T / 100

    arguments = torch.randn(19, 8220), torch.randn(8220, 410), torch.randn(420, 8220)
    assert kinds(product, *arguments) == {"matmul", "sum of parts"}
    assert_matches_eager(product, *arguments, **SUMS)


def test_dynamic_sequences():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(48, 3, 80, activation="gelu", batch_first=True)

        def forward(self, x):
            y = self.layer(x)
            return y, y @ y.mT, y.mT @ y, F.scaled_dot_product_attention(y, y, x, is_causal=True), y.sum((0, 1))

    more = [(torch.randn(batch, length, 48),) for batch, length in [(1, 1), (3, 17), (1, 300)]]
    shapes = ({0: Dim("batch"), 1: Dim("length")},)
    assert_matches_eager(Model().eval(), torch.randn(2, 40, 48), dynamic_shapes=shapes, more_args=more, **SUMS)


def test_winograd_keeps_nan_and_infinity_where_eager_has_them():
    model, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 30, 30)
    x[0, 3, 4, 5], x[0, 9, 20, 29], x[0, 0, 12, 12] = float("nan"), float("inf"), -float("inf")
    assert "conv 3x3 winograd" in kinds(model, x)
    assert_matches_eager(model, x, **SUMS)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv3d(32, 64, 3, (2, 1, 1), (2, 1, 0), (2, 1, 1)), (2, 32, 5, 13, 18)),
        (lambda: nn.Conv2d(20, 64, (5, 3), padding=(3, 2), dilation=(2, 3)), (1, 20, 29, 44)),
        (lambda: nn.Conv2d(32, 160, (2, 9), padding=(1, 4), dilation=(3, 1)), (1, 32, 19, 40)),
        (lambda: nn.Conv1d(96, 96, 3, padding=5, dilation=5), (2, 96, 303)),
    ],
    ids=["frames", "dilated", "wide", "signal"],
)
@pytest.mark.filterwarnings("ignore:the export holds only")
def test_winograd_takes_larger_dilated_and_3d_filters(layer, shape):
    model, x = layer(), torch.randn(shape)
    spoiled, larger = x.clone(), torch.randn(*shape[:2], *(size + 3 for size in shape[2:]))
    spoiled.view(-1)[[77, 4000]] = torch.tensor([float("nan"), float("inf")])
    shapes = (dict.fromkeys(range(2, len(shape)), Dim.DYNAMIC),)
    run = torchkiln.load(aot.export(model, x, dynamic_shapes=shapes).compile())
    assert any("winograd" in kernel.kind for kernel in run.artifact.metadata.kernels["main"])
    for image in (x, spoiled, larger):
        assert_same(run(image), model(image), **SUMS)


def test_batch_norm_activation_and_residual_need_no_kernels_of_their_own():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32)

        def forward(self, x):
            return F.mish(self.norm(self.conv(x.permute(0, 3, 1, 2)))).permute(0, 2, 3, 1) + x

    assert kinds(Block().eval(), torch.randn(1, 8, 8, 32)) == {"conv 1x1"}


def test_written_out_attention_stores_no_scores_unless_they_are_needed():
    model, args = CASES["written_out_attention"]()
    assert kinds(model, *args) == {"attention", "transpose"}

    def with_weights(x):
        weights = (x @ x.mT).softmax(-1)
        return weights @ x, weights

    assert "attention" not in kinds(with_weights, torch.randn(2, 16, 8))


def test_written_out_attention_over_any_number_of_keys():
    q, k = torch.randn(2, 9, 8), torch.randn(2, 6, 8)
    more = [(q, torch.randn(2, count, 8)) for count in (0, 1, 300)]
    shapes = (None, {1: Dim("keys")})
    assert_matches_eager(lambda q, k: (q @ k.mT).softmax(-1) @ k, q, k, dynamic_shapes=shapes, more_args=more)


def test_f64_products_are_tuned_and_stay_f64():
    model = nn.Sequential(nn.Conv2d(5, 21, 3), nn.Linear(9, 3), nn.Flatten(2), nn.Linear(24, 50)).double()
    run = assert_matches_eager(model, torch.randn(2, 5, 10, 11, dtype=torch.float64))
    products = [(record.kind, record.dtype) for record in run.artifact.metadata.kernels["main"] if record.flops]
    assert products == [("conv 3x3", "float64"), ("matmul", "float64"), ("matmul", "float64")]


def test_large_enlargements_take_one_axis_at_a_time():
    def model(x):
        return [F.interpolate(y, (45, 70), mode=mode) for y in (x, x.half()) for mode in ("bilinear", "bicubic")]

    assert_matches_eager(model, torch.randn(2, 5, 9, 11))


def test_decomposed_attention_is_fused_again():
    class Model(nn.Module):
        def forward(self, x, mask):
            return F.scaled_dot_product_attention(x, x.cos(), x.sin(), mask)

    x, mask = torch.randn(2, 3, 20, 16), torch.rand(20, 20) > 0.9
    mask[3] = False
    run = torchkiln.load(aot.export(torch.export.export(Model(), (x, mask)).run_decompositions()).compile())
    assert_same(run(x, mask), Model()(x, mask))
    assert "matmul" not in {record.kind for record in run.artifact.metadata.kernels["main"]}


def test_a_reduced_shortcut_stays_out_of_the_epilogue():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.linear = nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 2, 2), nn.Linear(40, 40)

        def forward(self, x):
            y = self.first(x)
            return F.avg_pool2d(y, 2) + self.second(y), F.layer_norm(x, [40]) + self.linear(x)

    assert_matches_eager(Model(), torch.randn(1, 3, 40, 40))


def test_long_sums_stay_accurate():
    x = torch.full((3, 1 << 22), 0.1)
    whole, rows = compiled(lambda t: (t.sum(), t.sum(1)), x)(x)
    torch.testing.assert_close(whole.double(), x.double().sum(), rtol=2e-5, atol=0)
    torch.testing.assert_close(rows.double(), x.double().sum(1), rtol=2e-5, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_gradients(transposed):
    def gradients(g, x, w, stride, groups):
        geometry = [stride] * 2, [1, 1], [1, 1], transposed, [0, 0], groups
        return torch.ops.aten.convolution_backward(g, x, w, [g.shape[1]], *geometry, [True] * 3)

    layer = nn.ConvTranspose2d if transposed else nn.Conv2d
    settings = [(24, 32, 1, 1), (6, 10, 2, 2), (8, 8, 1, 8)]
    args = []
    for inputs, outputs, stride, groups in settings:
        conv, x = layer(inputs, outputs, 3, stride, 1, groups=groups), torch.randn(5, inputs, 14, 13)
        args.append((torch.randn_like(conv(x)), x, conv.weight.detach()))
    model = Each(*(lambda g, x, w, s=setting: gradients(g, x, w, *s[2:]) for setting in settings))
    assert_matches_eager(model, *args, atol=2e-4)


def test_updates_in_place_see_the_old_values():
    def model(x, index):
        y, zeros = x.sin(), torch.zeros(4, 40)
        shifted = x.clone()
        shifted[1:] = x[:-1]
        return y.index_put((index,), y * 2), shifted, zeros.index_add(0, index, x), zeros.index_add(0, index, y), x + 1

    assert_matches_eager(model, torch.randn(4, 40), torch.tensor([2, 0, 3, 1]))


def test_winograd_keeps_a_huge_value_from_outputs_that_do_not_see_it():
    image, causal = nn.Conv2d(32, 32, 3, padding=1), nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(64, 64, 3))
    x, signal = torch.randn(1, 32, 30, 30), torch.randn(1, 64, 200)
    x[0, 3, 4, 5], x[0, 9, 20, 29], signal[0, 7, 103] = 1e9, -3e5, 1e9
    run = torchkiln.load(aot.export(Each(image, causal), x, signal).compile())
    assert sum("winograd" in kernel.kind and kernel.flops > 0 for kernel in run.artifact.metadata.kernels["main"]) == 2
    for ours, theirs in zip(run(x, signal), (image(x), causal(signal))):
        scale = theirs.abs().amax(1, keepdim=True)  # each pixel against its own largest channel
        assert_same(ours / scale, theirs / scale, atol=1e-4)


def test_the_innermost_loop_of_a_product_neither_finds_rows_nor_spills(tmp_path):
    """The last tile of 1001 rows overlaps the one before, and each clamp has constants that want a register."""
    convolutions = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 192, 1), nn.Conv2d(192, 192, 3, padding=1, groups=192)
    block = nn.Sequential(*(each for layer in convolutions for each in (layer, nn.ReLU6())), nn.Conv2d(192, 32, 1))
    model = Each(nn.Linear(200, 208), block)
    exported = aot.export(model, torch.randn(1001, 200), torch.randn(1, 32, 28, 28))
    exported.session.set_flags(f"--iree-hal-dump-executable-intermediates-to={tmp_path}")
    exported.compile(target="x86-64-v3")
    blocks = [block.split("\tj")[0] for path in tmp_path.glob("*.s") for block in path.read_text().split("\n.LBB")]
    loops = [block for block in blocks if block.count("vfmadd") >= 48]
    assert len(loops) >= 2
    assert not any("cmov" in loop or "(%rsp)" in loop for loop in loops)


class Aggregating(nn.Module):
    """Each part of the concatenation also feeds the next part, a residual or a result."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(5, 32, 1), nn.Conv2d(96, 16, 1)
        self.middle = nn.ModuleList([nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 1)])

    def forward(self, x):
        parts = [self.first(x).relu()]
        for layer in self.middle:
            parts.append(parts[-1] + layer(parts[-1]))
        return self.last(torch.cat(parts, 1)), parts[0].mean((2, 3)), F.max_pool2d(parts[1], 2)


def test_parts_with_other_readers_are_written_into_their_concatenation():
    calls = [(torch.randn(2, 5, 24, 20),), (torch.randn(3, 5, 7, 9),)]
    shapes = (dict.fromkeys((0, 2, 3), Dim.AUTO),)
    run = assert_matches_eager(Aggregating().eval(), *calls[0], more_args=calls[1:], dynamic_shapes=shapes, **SUMS)
    assert "cat" not in [kernel.kind for kernel in run.artifact.metadata.kernels["main"]]


def test_a_scale_for_each_channel_moves_into_the_weights():
    first, second = nn.Conv2d(3, 40, 1), nn.Conv2d(40, 24, 1, stride=2)

    def excited(x):
        x = first(x).relu()
        return second(x * x.mean((2, 3), keepdim=True).sigmoid())

    calls = [(torch.randn(2, 3, 21, 18),), (torch.randn(1, 3, 21, 18),)]
    run = assert_matches_eager(excited, *calls[0], more_args=calls[1:], dynamic_shapes=({0: Dim.AUTO},), **SUMS)
    assert "mul.Tensor" not in [kernel.kind for kernel in run.artifact.metadata.kernels["main"]]
