"""Saves a sample's MLIR by one of three frontends, and takes it through stock iree-compile and IREE's runtime."""

from __future__ import annotations

import contextlib
import functools
import io
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as ireert
import numpy as np
import torch

from conformance.cases import Case, Sample, copies
from conformance.isolation import Outcome, summary
from conformance.judging import fault_in

_LOCAL = "--iree-hal-target-device=local --iree-hal-local-target-device-backends="
CPU = f"{_LOCAL}llvm-cpu --iree-llvmcpu-target-cpu=host"
FLAGS = {
    "default": CPU,
    "data-tiling": f"{CPU} --iree-opt-level=O3 --iree-opt-data-tiling",
    "vmvx": f"{_LOCAL}vmvx",
    "vulkan": "--iree-hal-target-device=vulkan --iree-vulkan-target=rdna3",
    "cuda": "--iree-hal-target-device=cuda --iree-cuda-target=sm_80",
    "torch": CPU,  # from the torch dialect, where the others start from a frontend's usual output
}
COMPILE_ONLY = ("vulkan", "cuda")
FRONTENDS = ("torchkiln", "iree-turbine", "torch-mlir")
KEEP_DOUBLES = "--iree-input-demote-f64-to-f32=false"

_PATIENCE = 300  # seconds for one compile
_E = ireert.HalElementType
_ELEMENT_TYPES = {
    torch.bool: _E.BOOL_8,
    torch.bfloat16: _E.BFLOAT_16,
    torch.complex32: _E.COMPLEX_64 - 32,  # The low byte is the width.
    torch.complex64: _E.COMPLEX_64,
    torch.complex128: _E.COMPLEX_128,
    **{getattr(torch, f"float{bits}"): _E[f"FLOAT_{bits}"] for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): _E[f"SINT_{bits}"] for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): _E[f"UINT_{bits}"] for bits in (8, 16, 32, 64)},
}


class StockToolError(Exception):
    pass


def compiled(mlir: bytes, flags: str, patience: float = _PATIENCE) -> bytes:
    command = [str(Path(sys.executable).with_name("iree-compile")), "-", "--mlir-print-op-on-diagnostic=false"]
    done = subprocess.run([*command, *flags.split()], input=mlir, capture_output=True, timeout=patience)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise StockToolError(next((line for line in lines if "error" in line), f"it ended with {done.returncode}"))
    return done.stdout


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8).numpy()


def _as_given(result: Any, like: Any) -> Any:
    """A result with eager's dtype if it has that width, since not every frontend tells IREE of signs."""
    if not isinstance(result, ireert.HalBufferView):
        return torch.tensor(result, dtype=like.dtype) if isinstance(like, torch.Tensor) else result
    number = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}.get(type(like))
    dtype = number or like.dtype
    if (result.element_type & 0xFF) // 8 != dtype.itemsize:
        dtype = next(each for each, code in _ELEMENT_TYPES.items() if code == result.element_type)
    tensor = torch.empty(result.shape, dtype=dtype)
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.ndarray(tensor.nbytes, np.uint8, result.map())
    return tensor.item() if number else tensor


def results_of(binary: bytes, tensors: Sequence[torch.Tensor], expected: Sequence[Any]) -> list[Any]:
    """What `main` gives, in the types of `expected`. It returns nothing for a None."""
    config = ireert.Config("local-sync")
    module = ireert.VmModule.copy_buffer(config.vm_instance, binary)
    context = ireert.VmContext(config.vm_instance, [*config.default_vm_modules, module])
    inputs, outputs = ireert.VmVariantList(len(tensors)), ireert.VmVariantList(len(expected))
    memory = ireert.MemoryType.DEVICE_LOCAL | ireert.MemoryType.HOST_VISIBLE
    usage = ireert.BufferUsage.DEFAULT | ireert.BufferUsage.MAPPING
    for tensor in tensors:
        buffer = config.device.allocator.allocate_buffer(memory, usage, max(tensor.nbytes, 1))
        np.ndarray(tensor.nbytes, np.uint8, buffer.map())[:] = _bytes_of(tensor)
        inputs.push_ref(ireert.HalBufferView(buffer, tensor.shape, _ELEMENT_TYPES[tensor.dtype]))
    context.invoke(module.lookup_function("main"), inputs, outputs)
    given = (outputs.get_variant(place) for place in range(len(outputs)))
    views = [each.deref(ireert.HalBufferView) if isinstance(each, ireert.VmRef) else each for each in given]
    return [None if like is None or not views else _as_given(views.pop(0), like) for like in expected]


class _Model(torch.nn.Module):
    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self.call = sample.results

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return tuple(result for result in self.call(*tensors) if result is not None)


def saved_mlir(frontend: str, model: torch.nn.Module, args: tuple[Any, ...], stage: str, **options: Any) -> bytes:
    """Each frontend is imported here, since torch-mlir's LLVM cannot share a process with IREE's."""
    if frontend == "torch-mlir":
        from torch_mlir import fx

        output = "torch" if stage == "torch" else "linalg-on-tensors"
        return str(fx.export_and_import(model, *args, output_type=output, **options)).encode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlirbc")
        if frontend == "iree-turbine":  # It saves only the torch dialect.
            from iree.turbine import aot as turbine

            turbine.export(model, args=args, **options).save_mlir(path)
        else:
            from torchkiln import aot

            aot.export(model, args=args, **options).save_mlir(path, stage)
        return path.read_bytes()


@dataclass(frozen=True)
class Trial:
    frontend: str
    mode: str
    case: Case

    def __str__(self) -> str:
        return f"{self.frontend}/{self.mode}/{self.case}"


def countable(case: Case) -> bool:
    """Whether eager gives the sample one answer, and torch.export takes it."""
    try:
        sample, before = Sample(case), torch.get_rng_state()
        sample.expected(sample.tensors)
        if sample.op.has_nondeterministic_output or not torch.equal(before, torch.get_rng_state()):
            return False
        with contextlib.redirect_stderr(io.StringIO()):  # torch.export prints the graphs that it rejects
            torch.export.export(_Model(sample), tuple(copies(sample.tensors))).module()(*copies(sample.tensors))
    except Exception:
        return False
    return True


@functools.lru_cache(maxsize=2)
def _sample_as_mlir(frontend: str, case: Case, stage: str) -> bytes | Exception:
    sample = Sample(case)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return saved_mlir(frontend, _Model(sample), tuple(copies(sample.tensors)), stage)
    except Exception as error:
        return error


def _verdict(trial: Trial) -> tuple[str, str]:
    sample = Sample(trial.case)
    mlir = _sample_as_mlir(trial.frontend, trial.case, "torch" if trial.mode == "torch" else "linalg")
    if isinstance(mlir, Exception):
        return "refused", summary(mlir)
    expected = sample.expected(sample.tensors)
    count = len(expected) - len(sample.tensors)
    has_doubles = any(getattr(each, "dtype", None) in (torch.float64, torch.complex128) for each in expected)
    try:
        binary = compiled(mlir, f"{FLAGS[trial.mode]} {KEEP_DOUBLES * has_doubles}")
        if trial.mode in COMPILE_ONLY:
            return "right", ""
        actual = results_of(binary, sample.tensors, expected[:count])
    except Exception as error:
        return "refused", summary(error)
    fault = fault_in(sample, [*actual, *expected[count:]], expected, True)
    return ("wrong", fault) if fault else ("right", "")


def run(trials: Sequence[Trial]) -> Iterator[Outcome]:
    """An outcome for each trial. All must be of one frontend."""
    for trial in trials:
        verdict, detail = _verdict(trial)
        yield Outcome(str(trial), verdict, detail, "" if verdict == "right" else str(Sample(trial.case)))
