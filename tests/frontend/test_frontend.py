"""Capture, structure, locations and simplification."""

import collections
import dataclasses
import enum
import inspect
import re

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_matches_eager, assert_same, compiled
from torchkiln import aot
from torchkiln.errors import ArgumentError, ExportError, UnsupportedError
from torchkiln.frontend.passes import constants
from torchkiln.frontend.proof.snapshot import Snapshot

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    mask: torch.Tensor | None
    scale: float = 2.0


class Mode(enum.Enum):
    DOUBLE = 2
    TRIPLE = 3


class Memory:
    def __init__(self, past):
        self.past = [past]
        self.dtype = past.dtype


@torch.library.custom_op("frontend_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


@torch.library.custom_op("frontend_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


def ops_in(exported):
    return re.findall(r"torch\.aten\.(\w+)", exported.mlir_module.get_asm(large_resource_limit=0))


def test_nested_arguments_and_results_keep_their_structure():
    def model(batch, pair, *, extras, nothing=None):
        total = batch.values * batch.scale + pair.left - pair.right + extras["b"][1]
        return {"batch": Batch(total, None), "pair": Pair(total.sum(), [None, 7]), "max": total.max(0), 3: "text"}

    x = torch.randn(3, 2)
    extras = {"a": x + 1, "b": (x + 2, x + 3)}
    run = compiled(model, Batch(x, None), Pair(x * 2, x * 3), kwargs={"extras": extras, "nothing": None})
    arguments = Batch(x.flip(0), None), Pair(x * 5, x)
    assert_same(run(*arguments, extras=extras, nothing=None), model(*arguments, extras=extras))
    assert Batch not in torch.utils._pytree.SUPPORTED_NODES


def test_plain_objects_dtypes_and_enums_pass_through():
    def model(memory, dtype, mode):
        return Memory((memory.past[0] * mode.value).to(dtype))

    run = compiled(model, Memory(torch.ones(3)), torch.int32, Mode.TRIPLE)
    result = run(Memory(torch.arange(3.0)), torch.int32, Mode.TRIPLE)
    assert type(result) is Memory
    assert_same(vars(result), {"past": [torch.tensor([0, 3, 6], dtype=torch.int32)], "dtype": torch.int32})
    with pytest.raises(ArgumentError, match="mode"):
        run(Memory(torch.ones(3)), torch.int32, Mode.DOUBLE)


def test_a_method_of_a_module_made_in_inference_mode_and_exported_by_keyword():
    class Model(nn.Linear):
        def encode(self, x, shift):
            return self(x) - shift

    with torch.inference_mode():
        model, x, shift = Model(3, 3), torch.randn(2, 3), torch.randn(3)
        run = compiled(model.encode, kwargs={"shift": shift, "x": x})
        assert_same(run(x, shift), model.encode(x, shift))
    ordinary = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True))
    with torch.inference_mode():
        assert_matches_eager(ordinary, x)


def test_one_example_given_twice_is_still_two_arguments():
    x = torch.randn(4)
    assert_same(compiled(lambda a, b: a - 2 * b, x, x)(x, x + 1), x - 2 * (x + 1))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x[0] = 1
        return self.linear(x) * self.calls


@pytest.mark.parametrize("form", ["plain", "strict", "decomposed", "saved"])
def test_every_form_of_exported_program(form, tmp_path):
    model, x = Counting(), torch.randn(2, 3)
    program = torch.export.export(model, (x.clone(),), strict=form == "strict")
    if form == "decomposed":
        program = program.run_decompositions()
    if form == "saved":
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    run = torchkiln.load(aot.export(program).compile())
    for _ in range(2):
        ours, theirs = x.clone(), x.clone()
        assert_same((run(ours), ours), (model(theirs), theirs))


def test_changes_through_views_reach_their_bases():
    def model(x, y):
        row, flat = x[1], x.view(-1)
        row.mul_(2)
        x.t()[0] += y
        x.diagonal().zero_()
        first, second = x.chunk(2, dim=1)
        second.add_(first[:, :1])
        z = torch.zeros(3, 3, dtype=torch.int32)
        z[:, 1:] = x[:, :2] * 10
        return flat + 0, row, z

    assert_matches_eager(model, torch.randn(3, 3), torch.randn(3))


def test_as_strided_reads_the_layout_that_eager_has():
    def model(x):
        y = x * 2
        z = x.t() + 1  # laid out as a transpose
        y.as_strided((2,), (5,), 1).fill_(7)
        return y, y[1:].as_strided((2, 2), (1, 3)), z.as_strided((3, 2), (2, 1)), y.as_strided((4, 3), (1, 4))

    assert_matches_eager(model, torch.randn(3, 4))


def test_grad_mode_and_autocast_regions():
    def model(x, w):
        with torch.no_grad():
            y = x * 2
        with torch.autocast("cpu", torch.bfloat16):
            return y, y @ w

    assert_matches_eager(model, torch.randn(3, 4), torch.randn(4, 5))


def test_batch_norm_is_folded_into_what_precedes_it():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.images = nn.Sequential(
                nn.Conv2d(4, 6, 3, bias=False),
                nn.BatchNorm2d(6),
                nn.ConvTranspose2d(6, 4, 2, groups=2),
                nn.BatchNorm2d(4, affine=False),
            )
            self.rows = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5))

        def forward(self, images, rows):
            return self.images(images), self.rows(rows)

    model, images, rows = Model(), torch.randn(2, 4, 6, 6), torch.randn(7, 5)
    model(images * 3 + 1, rows * 3 + 1)
    assert "mul" not in ops_in(aot.export(model.eval(), images, rows))
    assert_matches_eager(model, images, rows)
    # Here the norm runs over another axis than the linear layer does.
    assert_matches_eager(model.rows, torch.randn(2, 5, 5))


def test_constants_are_folded_unless_they_grow_and_repeats_are_merged():
    weight = torch.randn(300)

    def model(x):
        unused = x.cos()  # noqa: F841
        return x * weight.exp() + x.tanh() + x.tanh() + weight[:, None] * weight, x * 0.0, x * -0.0

    exported = aot.export(model, torch.randn(300))
    ops = ops_in(exported)
    assert ("exp" in ops, "cos" in ops, ops.count("tanh"), ops.count("mul")) == (False, False, 1, 4)


def test_grouped_products_of_experts():
    def model(rows, weights, ends):
        return torch._grouped_mm(rows, weights, ends)

    rows, weights = torch.randn(7, 8).bfloat16(), torch.randn(3, 8, 8).bfloat16()
    ends = torch.tensor([[2, 5, 7], [0, 7, 7]], dtype=torch.int32)
    assert_matches_eager(model, rows, weights, ends[0], more_args=[(rows, weights, ends[1])])


def test_later_changes_to_the_model_do_not_reach_the_export(monkeypatch):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    expected = model(x)
    copied = aot.export(model, x)
    monkeypatch.setattr(constants, "_COPY_BUDGET", 0)
    shared = aot.export(model, x)
    model.weight.data.zero_()
    assert_same(torchkiln.load(copied.compile())(x), expected)
    with pytest.raises(ExportError, match="weight was changed after the export"):
        shared.compile()


def test_refusals_name_every_op_with_its_module_and_line():
    def helper(x):
        return mystery(x)

    class Inner(nn.Module):
        def forward(self, x):
            accumulate(x, x * 2)
            return helper(x)

    with pytest.raises(UnsupportedError) as raised:
        aot.export(nn.Sequential(collections.OrderedDict({'a "b"\n': Inner()})), torch.ones(2))
    lines = inspect.getsourcelines(Inner.forward)[1] + 1, inspect.getsourcelines(helper)[1] + 1
    found = [(each.op.split(".")[1], each.module_path, each.source) for each in raised.value.refusals]
    assert found == [
        (op, 'a "b"\n', f"{__file__}:{line}") for op, line in zip(("accumulate", "mystery"), lines, strict=True)
    ]


def test_users_can_decompose_ops_that_mutate():
    @torch.library.custom_op("frontend_tests::scale_", mutates_args=("x",))
    def scale_(x: torch.Tensor, factor: float) -> None:
        x *= factor

    @aot.register_decomposition(scale_)
    def _(x, factor):
        x.mul_(factor)

    def model(x):
        scale_(x[1:], 3.0)
        return x + 1

    assert_matches_eager(model, torch.randn(3))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(2, 5),), r"do not fit Linear: .*2x5 and 3x4(.|\n)*float32 tensor of shape \(2, 5\)"),
        ((torch.ones(2, 3), torch.ones(1)), "do not fit Linear: too many positional"),
        ((), "missing a required argument: 'input'"),
        (torch.ones(1, 3), r"bare float32 tensor of shape \(1, 3\); write args=\(x,\)"),
    ],
)
def test_examples_that_do_not_fit(args, message):
    with pytest.raises(ExportError, match=message):
        aot.export(nn.Linear(3, 4), args=args)


def test_examples_of_the_wrong_dtype():
    with pytest.raises(ExportError, match="do not fit Linear(.|\n)*float64"):
        aot.export(nn.Linear(3, 4), torch.ones(2, 3, dtype=torch.float64))


def test_branching_on_data_is_explained():
    def model(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(ExportError, match=r"torch\.cond(.|\n)*test_frontend.py:\d+: return x if"):
        aot.export(model, torch.ones(2))


def test_a_large_structure_among_the_globals_does_not_hold_up_an_export():
    def wrapped(number):
        return lambda: number

    registry = [[[[[[wrapped(number) for number in range(300)] for _ in range(300)]]]]]

    def model(x):
        return x + len(registry)

    assert len(Snapshot(model).places) < 5000
    assert_matches_eager(model, torch.randn(3))


@pytest.mark.parametrize("strict", [False, True])
def test_numpy_examples_are_arguments(strict):
    class Scaled(nn.Module):
        def forward(self, x, more, factor):
            return (x + more["y"]) * factor

    x, y = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((3, 2), np.float32).T
    run = torchkiln.load(aot.export(Scaled(), x, {"y": y}, np.int64(3), strict_export=strict).compile())
    assert_same(torch.from_numpy(run(x * 2, {"y": x}, 3)), torch.from_numpy(x * 9))


def test_the_proof_takes_dtypes_that_have_few_kernels():
    eighths = torch.arange(6.0).view(2, 3).to(torch.float8_e4m3fn)
    transposed = torchkiln.load(aot.export(lambda x: x.mT, eighths).compile())(eighths)
    assert transposed.dtype == eighths.dtype and torch.equal(transposed.float(), eighths.float().mT)
    x = torch.arange(6.0).view(2, 3).to(torch.complex32)
    actual = torchkiln.load(aot.export(lambda x: x.mT, x).compile())(x)
    assert actual.dtype == x.dtype
    assert_same(actual.to(torch.complex64), x.mT.to(torch.complex64))
