"""The integer, weight-only and bf16 kernels, on every instruction set that they are written for."""

from __future__ import annotations

import dataclasses

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines the quantized_decomposed ops
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import torchkiln
from conformance.quantized_cases import (
    Floats,
    Layer,
    Together,
    codes,
    conv,
    float_arguments,
    integer_layers,
    quantized,
    real,
    with_rounded_factors,
)
from tests.support import assert_same, products_of
from torchkiln import aot, lowering
from torchkiln.common.cpus import cpu_for
from torchkiln.lowering.ir.dtypes import int32, int64
from torchkiln.lowering.targets import dots

AVX512 = {"avx2", "fma", "avx512f", "avx512bw", "avx512vl"}


def emulate(monkeypatch, architecture, features):
    """Makes the host compile another CPU's kernels, with plain vector arithmetic in place of the one instruction."""
    cpu, run = cpu_for(architecture, frozenset(features)), dots.Dot.__call__
    monkeypatch.setattr(lowering, "cpu_for", lambda own, _: dataclasses.replace(cpu, architecture=own))
    monkeypatch.setattr(dots.Dot, "__call__", lambda dot, *args: run(dataclasses.replace(dot, instruction=None), *args))
    monkeypatch.setattr(dots.MatrixDot, "__call__", two_rows_by_two_columns)


def two_rows_by_two_columns(dot, math, upper, lower, weights, total):
    rows = [dots.recast(math, math.widened(word, int64, 1), int32, 2) for word in (upper, lower)]
    columns = dots.recast(math, weights, int32, 8)
    for part in range(2):
        left = math.shuffle(*rows, [part, part, part + 2, part + 2])
        right = math.shuffle(columns, columns, [4 * dot.half + part + at for at in (0, 2, 0, 2)])
        total = dots.Dot(dot.left, dot.weight, None)(math, left, right, total)
    return total


@pytest.mark.parametrize("variant", ["host", "portable", "vnni", "sdot", "smmla"])
def test_integer_products_are_exact(variant, monkeypatch):
    model, inputs = integer_layers()
    if variant == "vnni":
        emulate(monkeypatch, "x86_64", {*AVX512, "avx512vnni"})
    if variant == "sdot":
        emulate(monkeypatch, "aarch64", {"neon", "dotprod"})
    if variant == "smmla":
        emulate(monkeypatch, "aarch64", {"neon", "dotprod", "i8mm"})
    artifact = aot.export(model, inputs).compile(tuned=variant != "portable", cache=False)
    assert_same(torchkiln.load(artifact)(inputs), model(inputs), rtol=0, atol=0)
    if variant != "portable":
        assert [dtype for _, dtype in products_of(artifact)] == ["int8"] * len(inputs)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(-128, 127), st.integers(-128, 127))
def test_the_byte_multiply_is_chosen_exactly_when_it_cannot_saturate(first, second):
    sums = [a * first + b * second for a in (0, 255) for b in (0, 255)]
    assert dots.pairs_cannot_saturate(np.array([[first, second]], np.int8)) == all(-32768 <= n <= 32767 for n in sums)


def test_operands_known_only_at_run_time():
    def model(a, b, image, filters, x, weight):
        scale, zero = quantized.choose_qparams.tensor(x, 0, 255, 1e-9, torch.uint8)
        chosen = scale, zero, 0, 255, torch.uint8
        x = quantized.dequantize_per_tensor.tensor(quantized.quantize_per_tensor.tensor(x, *chosen), *chosen)
        return (
            real(a, 4) @ real(b, 130),
            F.conv_transpose2d(real(image, -3), real(filters), stride=2),
            F.conv2d(x, real(weight), padding=1),
            torch._int_mm(a[0], b[0].view(torch.int8)),
        )

    def arguments(batch, rows):
        matrices = codes(2, rows, 22), codes(2, 22, 9, dtype=torch.uint8)
        return *matrices, codes(1, 8, 4, 5), codes(8, 5, 3, 3), torch.randn(batch, 8, rows, 6), codes(9, 8, 3, 3)

    rows = Dim("rows", max=100)
    shapes = {1: rows}, None, None, None, {0: Dim("batch", max=8), 2: rows}, None
    artifact = aot.export(model, args=arguments(2, 9), dynamic_shapes=shapes).compile()
    run = torchkiln.load(artifact)
    for given_now in (arguments(2, 9), arguments(1, 1), arguments(3, 31)):
        assert_same(run(*given_now), model(*given_now), atol=1e-4)
    assert [dtype for _, dtype in products_of(artifact)] == ["int8"] * 4
    given_now[4][0, 0, 0, 0] = torch.nan
    with pytest.raises(torchkiln.ExecutionError, match="holds NaN"):
        run(*given_now)


def test_what_only_looks_quantized_keeps_its_meaning():
    weight, long_weight = codes(8, 16), torch.full((4, 140000), -128, dtype=torch.int8)
    along_sum, far = torch.rand(16), torch.tensor(1 << 26)

    def model(x, zero, long):
        return (
            F.linear(x.float() * along_sum, weight.float()),
            F.linear(x.float() - 0.5, weight.float()),
            F.linear(x.float() - zero, weight.float()),
            F.linear((x - 100).int(), weight.int()),  # wraps in int8 first
            F.linear(long.float(), long_weight.float()),  # would overflow an int32
        )

    arguments = codes(5, 16), far, torch.full((3, 140000), 128, dtype=torch.uint8)
    assert_same(torchkiln.load(aot.export(model, args=arguments).compile())(*arguments), model(*arguments), atol=1e-2)


class NarrowWeights(torch.nn.Module):
    def __init__(self, product, weight, group, zeros=None):
        super().__init__()
        self.product = product
        self.register_buffer("weight", weight)
        self.register_buffer("scales", torch.rand(len(weight), weight[0].numel() // group, 1) / 50)
        self.register_buffer("zeros", torch.randint(*zeros or (0, 1), self.scales.shape))

    def forward(self, x):
        grouped = self.weight.view(*self.scales.shape[:2], -1).float()
        return self.product(x, ((grouped - self.zeros) * self.scales).view(self.weight.shape))


def test_weight_only_products():
    torch.manual_seed(0)
    cases = [
        (NarrowWeights(F.linear, codes(50, 96, limit=7) - 1, 32), (1, 96), 4),
        (NarrowWeights(F.linear, codes(27, 36, dtype=torch.uint8) % 16, 6, (0, 16)), (9, 36), 4),
        (NarrowWeights(F.linear, codes(40, 21, limit=7), 7), (2, 21), 8),  # an odd group shares no bytes
        (NarrowWeights(F.linear, codes(33, 48), 48), (7, 48), 8),
        (NarrowWeights(F.linear, codes(5, 48), 16, (-9, 9)), (2, 3, 48), 8),
        (NarrowWeights(F.linear, codes(24, 16384, limit=7), 128), (14, 16384), 4),  # summed a chunk at a time
        (NarrowWeights(conv(padding=1), codes(12, 8, 3, 3, limit=7), 72), (1, 8, 6, 5), 4),
    ]
    layers, shapes, bits = zip(*cases)
    model, inputs = Together(layers), [torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes]
    artifact = aot.export(model, inputs).compile()
    assert_same(torchkiln.load(artifact)(inputs), model(inputs))
    assert [kind.split(", ")[1] for kind, _ in products_of(artifact)] == [f"int{n} weights" for n in bits]


def test_bf16_rounds_the_factors_and_nothing_else(monkeypatch):
    model, arguments = Floats(), float_arguments()
    emulate(monkeypatch, "x86_64", {*AVX512, "avx512bf16"})
    artifact = aot.export(model, args=arguments).compile(precision="bf16", cache=False)
    assert_same(torchkiln.load(artifact)(*arguments), with_rounded_factors(model, arguments))
    assert [dtype for _, dtype in products_of(artifact)] == ["bfloat16"] * 4


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v2", "aarch64"])
def test_bf16_is_refused_where_the_cpu_lacks_it(target):
    with pytest.raises(torchkiln.ArgumentError, match="bf16 dot products"):
        aot.export(torch.nn.Linear(8, 8), torch.randn(2, 8)).compile(target=target, precision="bf16")


@pytest.mark.parametrize(
    ("target", "precision", "instructions"),
    [
        ("x86_64:znver4", "bf16", ["vpdpbusd", "vdpbf16ps"]),
        ("x86_64:alderlake", "f32", ["vpdpbusd"]),
        ("x86_64:skylake-avx512", "f32", ["vpmaddubsw", "vpmaddwd"]),
        ("aarch64:neoverse-v1", "bf16", ["smmla", "bfmmla"]),
        pytest.param("aarch64:neoverse-v1:-i8mm", "bf16", ["sdot", "bfdot"], marks=pytest.mark.long),
    ],
)
def test_each_cpu_gets_its_instructions(target, precision, instructions, tmp_path):
    layers = [Layer(F.linear, codes(n, 32, limit=limit)) for n, limit in ((64, 64), (8, 127), (4, 64))]
    inputs = [*(codes(6, 32) for _ in layers), torch.randn(6, 32)]
    exported = aot.export(Together([*layers, torch.nn.Linear(32, 32)]), inputs)
    exported.session.set_flags(f"--iree-hal-dump-executable-intermediates-to={tmp_path}")
    exported.compile(target=target, precision=precision, cache=False)
    assembly = "".join(path.read_text() for path in tmp_path.glob("*.s"))
    assert [name for name in instructions if name not in assembly] == []
