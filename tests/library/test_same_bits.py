"""All that an artifact does, a library does with the same bits."""

import copy
import ctypes
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import torchkiln
from conformance import c_sweep
from conformance.c_binding import Library, LibraryError, Model, Twins, assert_same_bits
from tests.test_cases import CASES, REFUSALS
from torchkiln import aot
from torchkiln.runtime_bridge import cpu


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(10, 8), nn.Linear(8, 40)
        self.total, self.pair = nn.Buffer(torch.zeros(40)), nn.Buffer(torch.tensor([1 + 2j, 3j], dtype=torch.cdouble))

    def forward(self, x, tokens):
        y = self.linear(x + self.table(tokens)) / 9
        self.total += y.sum(0)
        z = torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (y,))
        _, w = torch.while_loop(lambda k, w: k < 3, lambda k, w: (k + 1, (w @ w.T @ w).tanh()), (torch.tensor(0), z))
        return w, y[y > 0], x, x, self.total, torch.rand(3), torch.zeros(0, 2)

    def swap(self, a, b):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)
        self.pair *= 1j
        return kept

    def kinds(self, unsigned, flags, narrow, deep):
        return unsigned.float(), unsigned, ~flags, narrow * 2, self.pair + 1, deep * 1e-3, torch.arange(3)


def _kinds():
    deep = torch.full([1] * 9 + [2], 1e-37)  # of a rank past 8, and with a product that is denormal
    return torch.tensor([2**32 - 1, 3], dtype=torch.uint32), torch.tensor(True), torch.randn(3).bfloat16(), deep


@pytest.mark.parametrize("tuned", [True, False])
def test_sizes_control_flow_state_and_methods(tuned, tmp_path):
    builder, rows = aot.FxProgramsBuilder(Everything().eval()), {0: Dim("rows")}
    example = torch.randn(3, 8), torch.tensor([1, 2, 3])
    builder.export_program(Everything.forward, args=example, dynamic_shapes=(rows, rows), name="main")
    builder.export_program(Everything.swap, args=(torch.zeros(5), torch.ones(5)), name="swap")
    builder.export_program(Everything.kinds, args=_kinds(), name="kinds")
    with Twins(aot.export(builder), tmp_path / "net", tuned=tuned) as twins:
        for count in (3, 0, 500, 1, 500):
            assert twins.check("main", torch.randn(count, 8), torch.randint(10, [count]))
            assert twins.check("swap", torch.randn(5), torch.randn(5))
        assert twins.check("main", torch.randn(1, 8), torch.tensor([10])) is None
        assert twins.check("main", torch.randn(2, 8), torch.tensor([1])) is None
        assert twins.check("kinds", *_kinds())[0][0] == 2**32
        with twins.library.open() as first, twins.library.open() as second:
            draws = [each.call("main", [x.numpy() for x in example], 7)[5] for each in (first, second)]
            assert not np.array_equal(*draws)
            first.save_checkpoint(tmp_path / "state")
            second.load_checkpoint(tmp_path / "state")
            assert_same_bits(
                *([each.read_state("pair"), each.read_state("total")] for each in (first, second)), "state"
            )


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.layers(x), labels)


def test_a_trainer_exchanges_checkpoints_with_python(tmp_path):
    def batch():
        return torch.randn(6, 8), torch.randint(3, [6])

    model = Loss()
    exported = aot.export_training(model, *batch(), optimizer=torch.optim.AdamW(model.parameters()))
    with Twins(exported, tmp_path / "net") as twins:
        assert all(twins.check(name, *batch()) for name in ("step", "step", "evaluate", "gradients"))
        assert twins.check("step", torch.randn(6, 8), torch.full([6], 3)) is None
        twins.models[0].save_checkpoint(tmp_path / "from_c")
        twins.module.save_checkpoint(tmp_path / "from_python")
        assert twins.check("step", *batch())
        twins.module.load_checkpoint(tmp_path / "from_c")
        twins.module.set_learning_rate(0.5)
        for each, file in zip(twins.models, ("from_python", "from_c"), strict=True):
            each.load_checkpoint(tmp_path / file)
            each.write_state("param_groups.0.lr", np.array(0.5))
        assert twins.check("step", *batch())
        assert safetensors.torch.load_file(tmp_path / "from_c")["layers.1.num_batches_tracked"] == 2

        twins.module.accumulate(*batch())
        twins.module.save_checkpoint(tmp_path / "midway")
        with pytest.raises(LibraryError, match="being accumulated"):
            twins.models[0].load_checkpoint(tmp_path / "midway")
        safetensors.torch.save_file(model.state_dict(), tmp_path / "weights_only")
        with pytest.raises(LibraryError, match="no tensor param_groups"):
            twins.models[0].load_checkpoint(tmp_path / "weights_only")


def test_quantized_kernels(tmp_path):
    x = torch.randn(9, 64)
    modes = ("dynamic", "weight_int8", "weight_int4")
    model = nn.Sequential(*(torchkiln.quantize(nn.Sequential(nn.Linear(64, 64)).eval(), mode=mode) for mode in modes))
    with Twins(aot.export(model.eval(), x), tmp_path / "net") as twins:
        assert twins.check("main", x)


class _Options(ctypes.Structure):
    _fields_ = [
        *(("path", ctypes.c_char_p), ("weights", ctypes.c_void_p), ("weights_size", ctypes.c_size_t)),
        *(("threads", ctypes.c_int), ("parallel_for", ctypes.c_void_p), ("context", ctypes.c_void_p)),
        *(("external_weights", ctypes.c_char_p), ("skip_checksums", ctypes.c_int)),
    ]


def _with_external(library, path):
    options = _Options(path=os.fsencode(library.folder / "net.weights"), threads=1, external_weights=os.fsencode(path))
    library.call("open_with", ctypes.byref(options), ctypes.byref(handle := ctypes.c_void_p()))
    return Model(library, handle)


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_external_weights_can_be_replaced(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(24, 24), nn.BatchNorm1d(24), nn.Linear(24, 24))
        model[2].weight = model[0].weight
        return model

    first, second, x = tied(), tied(), torch.randn(5, 24)
    other = aot.export(copy.deepcopy(second), x, external_weights=True)
    other.save_library(tmp_path / "other", name="net")
    other.save_weights(tmp_path / "ours.safetensors")
    theirs = {name: tensor.clone() for name, tensor in second.state_dict().items()}
    safetensors.torch.save_file({k: v for k, v in theirs.items() if k != "0.weight"}, tmp_path / "theirs.safetensors")
    safetensors.torch.save_file(theirs | {"2.weight": torch.ones(24, 24)}, tmp_path / "untied.safetensors")
    safetensors.torch.save_file(theirs | {"2.bias": torch.ones(23)}, tmp_path / "misfit.safetensors")
    exported = aot.export(first, x, external_weights=True)
    with Twins(exported, tmp_path / "net", weights=first.state_dict()) as twins:
        assert twins.check("main", x) and twins.check("main", x)
        expected, library = torchkiln.load(twins.module.artifact, weights=theirs)(x), twins.library
        opened = [_with_external(library, tmp_path / f"{name}.safetensors") for name in ("ours", "theirs")]
        for model in [*opened, library.open(weights=tmp_path / "other" / "net.weights")]:
            with model:
                assert_same_bits(model.call("main", [x.numpy()]), [expected], "result")
        for name, message in {"untied": "tied weights", "misfit": r"no tensor 2.bias of float32\[24\]"}.items():
            with pytest.raises(LibraryError, match=message):
                _with_external(library, tmp_path / f"{name}.safetensors")


@pytest.mark.skipif(cpu.host_architecture() != "x86_64", reason="it names x86 targets")
def test_the_best_target_that_this_cpu_has_is_chosen(tmp_path):
    lacking = min(cpu.absent_features() & {"xop", "avx512f"})
    model, x, unusable = nn.Linear(256, 256).eval(), torch.randn(7, 256), f"x86_64:x86-64-v3:+{lacking}"
    exported = aot.export(model, x)
    with Twins(exported, tmp_path / "net", target=["x86-64-v2", unusable, "x86-64-v3"]) as twins:
        assert twins.check("main", x)
        with pytest.raises(LibraryError, match="^x86-64-v3$"):  # The binding takes any text for an error.
            twins.library.call("target", twins.models[0].handle)
    assert (tmp_path / "net" / "net.weights").stat().st_size < 1.1 * model.weight.nbytes
    (tmp_path / "net.so").unlink()
    os.renames(tmp_path / "net", tmp_path / "again" / "net")
    exported.save_library(tmp_path / "again" / "net", target=unusable)
    assert [path.name for path in (tmp_path / "again" / "net").glob("*.o")] == ["net_kernels_0.o"]
    with pytest.raises(LibraryError, match=f"this CPU lacks ({lacking}|fma4|sse4a)"):
        Library(tmp_path / "again" / "net").open()


def test_a_model_without_kernels_or_weights(tmp_path):
    with Twins(aot.export(lambda x: (x, x[:0]), torch.ones(3)), tmp_path / "net") as twins:
        assert twins.check("main", torch.randn(3))


@pytest.mark.parametrize(("build", "seeds"), [(c_sweep._programs, [64, 65]), (c_sweep._graphs, [1, 2])])
def test_the_sweep(build, seeds):
    assert [outcome.verdict for outcome in c_sweep.outcomes(build, True, seeds)] == [c_sweep.SAME] * 2


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSALS])
def test_the_hard_cases(name, tmp_path):
    case = CASES[name]()
    exported = aot.export(case["model"], args=copy.deepcopy(case["args"]), dynamic_shapes=case.get("dynamic_shapes"))
    with Twins(exported, tmp_path / "net") as twins:
        for arguments in (case["args"], *case.get("more_args", ())):
            assert twins.check("main", *arguments) is not None
