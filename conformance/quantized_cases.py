"""Small models that reach the integer and bf16 kernels."""

import functools

import torch
import torch.ao.quantization.fx._decomposed  # defines the quantized_decomposed ops
import torch.nn.functional as F
from iree.compiler import ir

from conformance.comparing import assert_same
from torchkiln import aot
from torchkiln.lowering.targets.run_dots import RunDot

quantized = torch.ops.quantized_decomposed
# Powers of two, so that eager's float sums are exact too.
STEP, WEIGHT_STEP = 2.0**-5, 2.0**-7


def codes(*shape, dtype=torch.int8, limit=None):
    info = torch.iinfo(dtype)
    return torch.randint(-limit if limit else info.min, (limit or info.max) + 1, shape).to(dtype)


def real(x, zero=0, step=STEP):
    return quantized.dequantize_per_tensor(x, step, zero, torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max, x.dtype)


class Layer(torch.nn.Module):
    def __init__(self, product, weight, zero=0, weight_zeros=0):
        super().__init__()
        self.product, self.zero = product, zero
        self.register_buffer("weight", weight)
        self.register_buffer("scales", WEIGHT_STEP * 2.0 ** torch.randint(0, 3, weight.shape[:1]))
        self.register_buffer("zeros", torch.zeros(len(weight), dtype=torch.int64) + weight_zeros)

    def forward(self, x):
        info = torch.iinfo(self.weight.dtype)
        weight = quantized.dequantize_per_channel(
            self.weight, self.scales, self.zeros, 0, info.min, info.max, self.weight.dtype
        )
        return self.product(real(x, self.zero), weight)


class Together(torch.nn.ModuleList):
    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self, inputs)]


def conv(function=F.conv2d, **options):
    return functools.partial(function, **options)


def integer_layers():
    torch.manual_seed(0)
    unsigned = functools.partial(codes, dtype=torch.uint8)
    cases = [
        (Layer(F.linear, codes(70, 64), 3), unsigned(13, 64)),
        (Layer(F.linear, codes(37, 31, limit=64), -5), codes(2, 7, 31)),
        (Layer(F.linear, codes(16, 32, limit=64), 11), codes(1, 32)),
        (Layer(F.linear, unsigned(6, 20), 7, torch.randint(0, 256, (6,))), unsigned(5, 20)),
        # The extremes, at which a sum of two byte products leaves int16.
        (Layer(F.linear, torch.tensor([127, -128] * 8, dtype=torch.int8).repeat(8, 1).T), unsigned(4, 8) | 255),
        # Sums of four byte products that just fit an int16, and that just do not; and a sum that goes in chunks.
        (Layer(F.linear, torch.tensor([[32] * 8, [-32] * 8] * 8, dtype=torch.int8)), unsigned(5, 8) | 255),
        (Layer(F.linear, torch.tensor([[33, 32, 0, 0, 32, 32, 0, 0]] * 16, dtype=torch.int8)), unsigned(5, 8) | 255),
        (Layer(F.linear, codes(24, 16368, limit=3), 2), codes(9, 16368)),
        (Layer(conv(stride=2, padding=3), codes(16, 3, 7, 7, limit=64), 100), unsigned(2, 3, 17, 21)),
        (Layer(conv(padding=(2, 1), dilation=(2, 1), groups=2), codes(10, 9, 3, 3), -20), codes(1, 18, 6, 7)),
        (Layer(conv(F.conv1d), codes(3, 1, 5), 1), codes(2, 1, 19)),
        (Layer(conv(padding=1, stride=2, groups=21), codes(21, 1, 3, 3), 9), unsigned(2, 21, 9, 11)),
    ]
    layers, inputs = zip(*cases)
    return Together(layers), list(inputs)


class Floats(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = torch.nn.Conv2d(3, 10, 3, 2, 1), torch.nn.Conv2d(18, 20, 3, padding=1, groups=2)
        self.linear = torch.nn.Linear(33, 70)

    def forward(self, image, features, x, y):
        return self.stem(image), self.conv(features), self.linear(x), x @ y


def float_arguments():
    return torch.randn(2, 3, 9, 9), torch.randn(1, 18, 5, 7), torch.randn(7, 33), torch.randn(33, 18)


@torch.no_grad()
def with_rounded_factors(model, arguments):
    rounded = {name: x.bfloat16().float() for name, x in model.named_parameters() if name.endswith("weight")}
    return torch.func.functional_call(model, rounded, tuple(x.bfloat16().float() for x in arguments))


class Narrow(torch.nn.Module):
    def __init__(self, columns, depth, low, high, group, table=torch.float32, offset=True):
        super().__init__()
        self.register_buffer("codes", torch.randint(low, high, (columns, depth // group, group), dtype=torch.int8))
        self.register_buffer("scales", (torch.rand(columns, depth // group, 1) / high).to(table))
        self.offsets = (torch.randn(columns, depth // group, 1) / 4).to(table) if offset else None

    def forward(self, x):
        weights = self.codes.float() * self.scales.float()
        return F.linear(x, (weights if self.offsets is None else weights + self.offsets.float()).flatten(1))


class NarrowLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.side_by_side = torch.nn.ModuleList(Narrow(columns, 96, 0, 16, 32, torch.float16) for columns in (40, 33))
        self.alone = torch.nn.ModuleList([Narrow(70, 96, -128, 128, 96, offset=False), Narrow(32, 96, -128, 128, 32)])
        self.after_norm = Narrow(50, 96, -8, 8, 96, offset=False)

    def forward(self, x, rounded=lambda x, bits: x):
        first = [layer(rounded(x, 4)) for layer in self.side_by_side]
        return (
            *first,
            *(layer(rounded(x, 8)).relu() for layer in self.alone),
            self.after_norm(rounded(F.layer_norm(x, [96]), 4)),
        )


def export_rounding(model, *args, **options):
    exported = aot.export(model, *args, **options)
    module = exported.mlir_module
    module.attributes["torchkiln.round_activations"] = ir.UnitAttr.get(module.context)
    return exported


def assert_close_to_rounded(results, model, x, cpu):
    """Against a `NarrowLayers` whose activations are rounded as `cpu`'s kernels round them."""

    def rounded(x, bits):
        runs = x.unflatten(-1, (-1, 32))
        step = runs.abs().amax(-1, keepdim=True) / RunDot.of(cpu, bits).largest
        return ((runs / step).nan_to_num().round() * step).flatten(-2)

    for ours, theirs in zip(results, model(x, rounded), strict=True):
        # A value that lies on the edge between two codes may round either way, which moves its row.
        far = ~torch.isclose(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)
        assert far.any(-1).sum() <= 2
        assert_same(ours, theirs, atol=0.06)
