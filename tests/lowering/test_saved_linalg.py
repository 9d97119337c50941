"""Saved MLIR of more kinds of program in stock tools: what it holds, and that it gives eager's answer."""

import functools
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

from conformance.stock_tools import CPU, FLAGS, KEEP_DOUBLES, StockToolError, compiled, results_of
from tests.support import assert_matches_eager, assert_same
from torchkiln import aot

AUTO = torch.export.Dim.AUTO
UPSTREAM = {"func", "arith", "math", "linalg", "tensor", "scf", "cf", "complex"}


def saved(model, *args, stage="linalg", **options):
    aot.export(model, args=args, **options).save_mlir(file := io.BytesIO(), stage)
    return file.getvalue()


def dialects_in(mlir):
    return set(re.findall(r"^ *(?:%[^=\n]+= )?([a-z_]+)\.[a-z_.\d]+[ (]", mlir.decode().partition("{-#")[0], re.M))


def assert_right(mlir, model, *args, flags=CPU, **tolerances):
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*args))
    assert_same(results_of(compiled(mlir, flags), args, expected), expected, **tolerances)


def tool(name, *words, **options):
    return subprocess.run([Path(sys.executable).with_name(name), *words], check=True, capture_output=True, **options)


def test_a_convolutional_network_is_named_ops_on_named_weights():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.SiLU())
            self.wide, self.each = nn.Conv2d(16, 8, 3, padding=2, dilation=2), nn.Conv2d(16, 16, 3, 1, 1, groups=16)
            self.grouped = nn.Conv2d(24, 6, 3, groups=2)

        def forward(self, x):
            x = F.max_pool2d(self.stem(x), 3, 2, 1, ceil_mode=True)
            x = F.avg_pool2d(torch.cat([self.wide(x), self.each(x)], 1), 2, 1, 1, count_include_pad=False)
            return self.grouped(x)[:, 1:].softmax(1)

    model = Network().eval()
    mlir = saved(model, torch.randn(2, 3, 20, 22), dynamic_shapes=({0: AUTO},))
    names = "conv_2d_nhwc depthwise_conv_2d matmul pooling_nhwc_max pooling_nhwc_sum softmax fill transpose".split()
    wanted = [*(f"linalg.{name}" for name in names), "tensor.pad", "tensor.concat", "<stem.0.weight>", "<each.bias>"]
    assert [name for name in [*wanted, Path(__file__).name] if name.encode() not in mlir] == []
    assert dialects_in(mlir) <= UPSTREAM
    tool("torch-mlir-opt", input=mlir)
    assert_right(mlir, model, torch.randn(3, 3, 20, 22), flags=FLAGS["data-tiling"])


def test_wide_layer_norms_and_masked_attention_of_any_size_with_data_tiling():
    def layer(x, y, mask):
        x = x + y
        q, k, v = F.layer_norm(x, [768]).unflatten(2, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        return x, F.scaled_dot_product_attention(q, k, v, mask[:, None, None])

    def inputs(batch, length):
        mask = torch.rand(batch, length) > 0.3
        mask[1] = False
        return torch.randn(batch, length, 768), torch.randn(batch, length, 768), mask

    mlir = saved(layer, *inputs(2, 8), dynamic_shapes=[{0: AUTO, 1: AUTO}] * 3)
    assert_right(mlir, layer, *inputs(3, 17), flags=FLAGS["data-tiling"])


def test_functions_are_right_where_irees_own_are_not():
    def functions(x, y):
        return x.sin(), x.cos(), x.tan(), x**y, x.fmod(y), x.hypot(y), x.sinh(), x.asinh(), x.atan2(y), x.erf(), x.exp()

    edges = torch.tensor([0, -0.0, 1, -1, 2, -3, 10, 0.5, 1e-20, 4e4, -1e17, float("inf"), float("nan")])
    x, y = torch.cartesian_prod(torch.cat([edges, torch.randn(20) * 100]), edges).t().contiguous()
    mlir = saved(functions, x, y)
    assert b"f64" not in mlir.partition(b"module")[2] and b"math.sin" in mlir and b"math.powf" in mlir
    assert_right(mlir, functions, x, y)


def test_what_needs_f64_in_an_f32_model_is_computed_exactly_without_it():
    def scaled(x, y):
        a, b = y[0].item(), y[1].item()
        shorter = F.interpolate(x[None, None], scale_factor=0.7)
        return a + b, a * b - 0.1, a / b, shorter, (x * 1e15).cumprod(0)[::2] * 0 + x[::2]

    mlir = saved(scaled, torch.rand(20), torch.rand(2), dynamic_shapes=({0: AUTO}, None))
    binary = compiled(mlir, f"{CPU} {KEEP_DOUBLES}")
    compiled(mlir, CPU)
    for length, y in zip((10, 30, 90), torch.tensor([[1e-20, 3.0], [-7.3, 1e30], [0.3, -0.3]]), strict=True):
        args = torch.rand(length) * 1e-15, y
        expected = scaled(*args)
        ours = results_of(binary, args, expected)
        assert ours[:3] == list(expected[:3])
        assert_same(ours[3:], list(expected[3:]))


def test_an_f64_model_is_refused_without_its_flag():
    def inside(x):
        return ((x.double() + 1e-10) - x.double()).float() * 1e10

    mlir = saved(inside, torch.ones(3))
    with pytest.raises(StockToolError, match=KEEP_DOUBLES):
        compiled(mlir, CPU)
    assert_right(mlir, inside, torch.ones(3), flags=f"{CPU} {KEEP_DOUBLES}")


@pytest.mark.parametrize(("level", "message"), [("O0", "out of range|must have the shape"), ("O3", "OUT_OF_RANGE")])
def test_checks_stay_at_every_level(level, message):
    def look_up(table, rows, added):
        return table[rows] + added

    count = {0: torch.export.Dim("count", max=8)}
    table, rows = torch.randn(4), torch.tensor([3, 0, -1])
    mlir = saved(look_up, table, rows, torch.ones(3), dynamic_shapes=(None, count, count))
    binary, expected = compiled(mlir, f"{CPU} --iree-opt-level={level}"), [table[rows] + 1]
    assert_same(results_of(binary, (table, rows, torch.ones(3)), expected), expected)
    for bad in [(rows + 1, torch.ones(3)), (rows, torch.ones(2)), (rows.repeat(3), torch.ones(9))]:
        with pytest.raises(Exception, match=message):
            results_of(binary, (table, *bad), expected)


def test_scans_and_sorts_of_any_size_are_upstream_loops():
    def ordered(x):
        return x.cumsum(1), *x.sort(dim=1, stable=True), *x.cummax(0), x[x > 0]

    mlir = saved(ordered, torch.randn(4, 6), dynamic_shapes=({0: AUTO, 1: AUTO},))
    assert dialects_in(mlir) <= UPSTREAM
    assert_right(mlir, ordered, torch.randn(5, 37).round(decimals=1))


def test_recurrent_layers_and_factorizations_are_upstream_loops():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, proj_size=3, bidirectional=True)

        def forward(self, x):
            return self.lstm(x), torch.linalg.inv(x + 3 * torch.eye(3)), torch.linalg.qr(x).R

    model, x = Model().eval(), torch.randn(5, 3, 3)
    mlir = saved(model, x)
    assert dialects_in(mlir) <= UPSTREAM
    assert_right(mlir, model, x)


def test_scalar_loops_are_not_for_cpus_only():
    def values(x):
        return torch.linalg.svdvals(x)

    x = torch.randn(2, 3, 3)
    mlir = saved(values, x)
    assert_right(mlir, values, x, flags=FLAGS["vmvx"])
    assert compiled(mlir, FLAGS["vulkan"])


def test_indexed_writes_leave_arguments_and_each_other_alone():
    def written(x, rows):
        sums = [x.new_zeros(x.shape).index_add(0, rows, x[:2] * k) for k in (1, 2)]
        shifted = x.clone()
        shifted[1:] = x[:-1]
        return *sums, shifted, x.index_copy(0, rows, x[:2] + 1), x.flip(0)

    rows = torch.tensor([2, 0])
    shapes, more = ({0: AUTO}, None), [(torch.randn(9, 4), rows)]
    assert_matches_eager(written, torch.randn(6, 4), rows, dynamic_shapes=shapes, more_args=more, portable=True)


def test_a_selection_with_dynamic_strides_beside_a_product():
    def selected(a, b, table):
        return a @ b + table[:, 2]

    args = torch.randn(3, 5, 6), torch.randn(3, 6, 7), torch.randn(3, 4, 5, 7)
    assert_right(saved(selected, *args, dynamic_shapes=({1: AUTO}, None, {1: AUTO, 2: AUTO})), selected, *args)


@pytest.mark.parametrize("stage", ["linalg", "torch"])
def test_state_and_external_weights_in_iree_run_module(tmp_path, stage):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)
            self.register_buffer("calls", torch.ones(()), persistent=False)

        def forward(self, x):
            self.calls += 1
            return (self.layer(x) * self.calls).view(x.shape[0] * 3) / x.shape[0]

    model, x = Counter().eval(), torch.ones(5, 4)
    exported = aot.export(model, x, dynamic_shapes=({0: AUTO},), external_weights=True)
    exported.save_weights(tmp_path / "weights.irpa")
    exported.save_mlir(tmp_path / "model.mlir", stage)
    mlir = (tmp_path / "model.mlir").read_bytes()
    assert b"torch.operator" not in mlir
    (tmp_path / "model.vmfb").write_bytes(compiled(mlir, CPU))
    words = ["--module=model.vmfb", "--parameters=model=weights.irpa", "--input=5x4xf32=1", "--output=@y.npy"]
    tool("iree-run-module", *words, *["--function=main"] * (stage == "torch"), cwd=tmp_path)
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


def test_the_torch_stage_has_stock_ops_for_splits_and_control_flow():
    def branches(x):
        a, b = x.split([1, 3])
        return torch.cond(x.sum() > 0, lambda b: b * 2.0, lambda b: b - 1, (b,)) + a

    def loop(x):
        return torch.while_loop(lambda y: y.sum() < 50, lambda y: (y.abs() * 2 + 1,), (x,))

    for function in (branches, loop):
        assert_right(saved(function, torch.ones(4), stage="torch"), function, -torch.ones(4))


def test_the_torch_stage_has_stock_ops_for_what_the_dialect_lacks():
    def mixed(x, rows, mean):
        normal = F.batch_norm(x, mean, mean.abs() + 1)
        written = x.index_copy(1, rows, x[:, :2] * 2), x.index_add(0, rows, x[:2], alpha=2)
        return normal, *written, torch.rsub(x, normal), x[None, :, None].squeeze((0, 1, 2)), F.prelu(x, mean)

    args = torch.randn(3, 4), torch.tensor([2, 0]), torch.randn(4)
    assert_right(saved(mixed, *args, stage="torch"), mixed, *args)


@pytest.mark.parametrize("masked", [False, True])
def test_the_torch_stage_has_stock_ops_for_a_training_steps_attention(masked):
    def ours(gradient, q, k, v, mask=None):
        of_query, *others = torch.ops.torchkiln.attention_gradients(gradient, q, k, v, mask, not masked, None)
        return of_query, *(each.sum(1, keepdim=True) for each in others)

    def eager(gradient, q, k, v, mask=None):
        attend = functools.partial(
            F.scaled_dot_product_attention, attn_mask=mask, is_causal=not masked, enable_gqa=True
        )
        return torch.func.vjp(attend, q, k, v)[1](gradient)

    args = *torch.randn(2, 1, 2, 5, 16), *torch.randn(2, 1, 1, 7, 16), *[torch.ones(5, 7).tril(-1).bool()] * masked
    assert_right(saved(ours, *args, stage="torch", verify=False), eager, *args)


def test_the_torch_stage_has_stock_ops_for_a_fused_loss():
    def ours(gradient, *operands):
        fused = torch.ops.torchkiln
        return fused.vocabulary_loss(*operands, -100), *fused.vocabulary_gradients(gradient, *operands, -100)

    def eager(gradient, hidden, weight, bias, labels):
        def losses(*layer):
            return F.cross_entropy(F.linear(*layer), labels, reduction="none")

        result, backward = torch.func.vjp(losses, hidden, weight, bias)
        return result, *backward(gradient)

    args = torch.randn(4), torch.randn(4, 8), torch.randn(11, 8), torch.randn(11), torch.tensor([3, -100, 0, 10])
    assert_right(saved(ours, *args, stage="torch", verify=False), eager, *args)


def test_what_only_iree_turbine_has_points_to_the_migration_page():
    with pytest.raises(AttributeError, match=r"CompiledModule.*docs/migration\.md"):
        aot.CompiledModule  # noqa: B018
    with pytest.raises(ImportError, match=r"CompiledModule.*docs/migration\.md"):
        from torchkiln.aot import CompiledModule  # noqa: F401
    assert not hasattr(aot, "no_such_name") and not hasattr(aot, "CompiledModule")
