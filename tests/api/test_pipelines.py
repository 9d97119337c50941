"""Other tools' ways in and out: iree-turbine scripts, IREE's own programs, torch-mlir and torch.compile."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import iree.runtime as ireert
import numpy as np
import pytest
import torch
from iree.compiler import api, ir
from torch import nn
from torch.export import Dim

import torchkiln
from tests.support import assert_same
from torchkiln import aot
from torchkiln.api.jit import programs
from torchkiln.frontend.capture.mlir_reader import read_torch_mlir

TOOLS = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def _mlp():
    return nn.Sequential(nn.Linear(6, 40), nn.GELU(), nn.Linear(40, 3)).eval()


def test_a_turbine_script_runs_in_plain_iree_runtime(tmp_path, capsys):
    model, x = _mlp(), torch.randn(2, 6)
    exported = aot.export(model, args=(x,), module_name="net", function_name="run", strict_export=True)
    exported.session.set_flags("--iree-opt-level=O2", "--iree-llvmcpu-target-cpu=host")
    exported.import_to("import")
    exported.verify()
    exported.print_readable()
    assert "torch.aten.linear" in capsys.readouterr().out
    exported.import_to("IREE-internal")
    assert "linalg.generic" in str(exported.mlir_module)
    with pytest.raises(ValueError, match="cannot go back"):
        exported.import_to("torch_ir")
    exported.save_mlir(tmp_path / "model.mlirbc")
    assert ir.Module.parse((tmp_path / "model.mlirbc").read_bytes(), ir.Context()).operation.verify()

    output = api.Output.open_membuffer()
    binary = exported.compile(save_to=output, target_backends=("llvm-cpu",))
    config = ireert.Config("local-task")
    for module in (
        ireert.VmModule.copy_buffer(config.vm_instance, output.map_memory()),
        ireert.VmModule.wrap_buffer(config.vm_instance, binary.map_memory()),
    ):
        assert module.name == "net"
        result = ireert.load_vm_module(module, config).run(x.numpy()).to_host()
        assert_same(torch.tensor(result), model(x))


def test_what_a_turbine_script_cannot_have_is_refused():
    x = torch.randn(2, 6)
    exported = aot.export(_mlp(), x)
    with pytest.raises(ValueError, match="not both"):
        aot.export(_mlp(), x, args=(x,))
    with pytest.raises(ValueError, match="target_backends must be one of 'llvm-cpu', not 'cuda'"):
        exported.compile(None, target_backends="cuda")
    for flag in ("--iree-no-such-flag", "--iree-hal-target-device=hip", "-o"):
        with pytest.raises(ValueError, match=flag):
            exported.session.set_flags(flag)
    exported.session.set_flags("--iree-llvmcpu-target-triple=aarch64-linux-gnu")
    assert exported.compile().metadata.target.architecture == "aarch64"
    with pytest.raises(ValueError, match="give only one"):
        exported.compile(target="host")


def test_externalized_parameters_load_as_turbine_users_load_them(tmp_path):
    model, x = _mlp(), torch.randn(2, 6)
    aot.externalize_module_parameters(model, external_scope="model", prefix="net")
    aot.save_module_parameters(tmp_path / "weights", model, prefix="net")
    binary = aot.export(model, x).compile(save_to=None)
    index, config = ireert.ParameterIndex(), ireert.Config("local-task")
    index.load(str(tmp_path / "weights.irpa"))
    assert ireert.parameter_index_entry_as_numpy_ndarray(dict(index.items())["net.0.weight"]).shape == (40, 6)
    modules = ireert.load_vm_modules(
        ireert.create_io_parameters_module(config.vm_instance, index.create_provider(scope="model")),
        ireert.create_hal_module(config.vm_instance, config.device),
        ireert.VmModule.copy_buffer(config.vm_instance, binary.map_memory()),
        config=config,
    )
    assert_same(torch.tensor(modules[-1].main(x.numpy()).to_host()), model(x))
    assert_same(torchkiln.load(binary, weights=tmp_path / "weights.irpa")(x), model(x))


def test_a_change_to_the_live_module_is_compiled():
    exported = aot.export(lambda x: x * 2.5, torch.ones(3))
    body = exported.mlir_module.regions[0].blocks[0].operations[0].regions[0].blocks[0]
    (constant,) = (op for op in body.operations if op.operation.name == "torch.constant.float")
    constant.attributes["value"] = ir.FloatAttr.get_f64(4.0, exported.mlir_module.context)
    assert_same(torchkiln.load(exported.compile())(torch.ones(3)), torch.full((3,), 4.0))


@pytest.mark.parametrize("stage", ["linalg", "tuned"])
def test_saved_mlir_runs_by_the_commands_in_its_first_lines(tmp_path, stage):
    model = _mlp().double()
    exported = aot.export(model, torch.zeros(2, 6).double(), dynamic_shapes=({0: Dim("batch")},))
    exported.save_mlir(path := tmp_path / "it's a model.mlir", stage)
    compile_line, run_line = (line.removeprefix("// ") for line in path.read_text().splitlines()[:2])
    subprocess.run(f"{compile_line} && {run_line} --output=@y.npy", shell=True, check=True, cwd=tmp_path, env=TOOLS)
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), model(torch.zeros(8, 6).double()))
    with pytest.raises(torchkiln.ArtifactError, match="not a torchkiln artifact"):
        torchkiln.load(tmp_path / "model.vmfb")


_FOR_TORCH_MLIR = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.MaxPool2d(2))
        self.head = torch.nn.Sequential(torch.nn.LayerNorm(18), torch.nn.Linear(18, 5), torch.nn.GELU("tanh"))
        self.register_buffer("mask", torch.tensor([True, False, True, True, False]))

    def forward(self, x):
        first, second = self.body(x).flatten(1).split(18, dim=1)
        y = self.head(first + second).masked_fill(self.mask, 0.5) + torch.arange(5)
        return y.softmax(1), y.argmax(1).to(torch.int32)

model, x = Model().eval(), torch.linspace(-2, 2, 2 * 3 * 8 * 8).sin().reshape(2, 3, 8, 8)
"""
_EXPORT_WITH_TORCH_MLIR = """
from torch_mlir import fx
dynamic = ({0: torch.export.Dim("n")},)
for name, output, shapes in [("raw", "raw", None), ("torch", "torch", None), ("dynamic", "raw", dynamic)]:
    program = torch.export.export(model, (x,), dynamic_shapes=shapes).run_decompositions()
    open(f"{name}.mlir", "w").write(str(fx.export_and_import(program, output_type=output)))
"""


@pytest.mark.long
def test_torch_dialect_files_go_both_ways_with_torch_mlir(tmp_path):
    exec(_FOR_TORCH_MLIR, namespace := {"torch": torch})
    model, x = namespace["model"], namespace["x"]
    # Its LLVM cannot share a process with IREE's.
    script = f"import torch\n{_FOR_TORCH_MLIR}{_EXPORT_WITH_TORCH_MLIR}"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    aot.export(model, x).save_mlir(tmp_path / "ours.mlir", "torch")
    aot.export(model, x, dynamic_shapes=({0: Dim("n")},)).save_mlir(tmp_path / "ours-dynamic.mlir", "torch")
    for name in ("ours.mlir", "ours-dynamic.mlir"):
        subprocess.run(["torch-mlir-opt", name, "-o", "parsed.mlir"], check=True, cwd=tmp_path, env=TOOLS)
    for name, example in [("raw", x), ("torch", x), ("ours", x), ("dynamic", torch.randn(5, 3, 8, 8))]:
        run = torchkiln.load(aot.export(read_torch_mlir(tmp_path / f"{name}.mlir")).compile())
        assert_same(run(example), model(example))


def test_torch_compile_trains_with_dynamic_shapes(monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh())

        def forward(self, x):
            hidden = self.layers(x)
            return hidden.reshape(x.shape[0] * 2, 4).square().mean(), hidden.t()[1:]

    exports, export = [], programs.export_form
    monkeypatch.setattr(programs, "export_form", lambda *args: exports.append(1) or export(*args))
    eager = Model()
    ours = copy.deepcopy(eager)
    run = torch.compile(ours, backend="torchkiln", dynamic=True)
    for batch in (5, 9, 3):
        x = torch.randn(batch, 6)
        results = [model(x) for model in (run, eager)]
        for loss, view in results:
            (loss + view[2].exp().sum()).backward()
        assert_same(*results)
        assert_same(*([parameter.grad for parameter in model.parameters()] for model in (ours, eager)), atol=1e-4)
    assert_same(ours.state_dict(), eager.state_dict())
    assert len(exports) == 2  # one forward and one backward, for all batches


def test_torch_compile_keeps_aliases_strides_and_changes():
    def function(x, counter):
        counter += 1
        y = x.t() * 2
        return y, y.t().view(-1)[1:], x[1:, ::2]

    x, counter = torch.randn(3, 4), torch.zeros(())
    actual = torch.compile(function, backend="torchkiln", options={"threads": 1})(x, counter)
    expected = function(x, torch.zeros(()))
    assert_same(actual, expected)
    assert counter == 1 and [each.stride() for each in actual] == [each.stride() for each in expected]
    assert actual[2].data_ptr() == x[1:].data_ptr()


def test_torch_compile_by_name_differentiates_fused_attention():
    def function(query, key, value, mask):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, mask, enable_gqa=True) + attend(query, query, query, is_causal=True, scale=0.7)

    inputs = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.rand(5, 5) > 0.3
    mask[1] = False
    results = [run(*inputs, mask) for run in (torch.compile(function, backend="torchkiln"), function)]
    assert_same(*((result, torch.autograd.grad(result.sin().sum(), inputs)) for result in results))
