"""How each engine gets a model ready, and how it is called.

`prepare` runs once, with torch, and leaves files in a folder. `load` runs in the process that races, and yields the
engine's ways to run the model, of which the fastest right one counts.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import memory, workloads
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Job:
    model: str
    folder: Path  # the model's, shared by the engines
    threads: int
    avx2: bool  # hold the engine to AVX2 on a CPU that has more


Call = Callable[[], Any]
Variants = Iterator[tuple[str, Call]]


@dataclass(frozen=True)
class Engine:
    load: Callable[[Job, list[np.ndarray]], Variants]
    prepare: Callable[[Job, Workload], None] | None = None
    package: str = ""  # files that were prepared with this version of it are reused; ours are made afresh


def _load_torch(job: Job, inputs: list[np.ndarray], compiled: bool) -> Variants:
    import torch
    import torch._inductor.config

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    model, tensors = workloads.build(job.model).model, [torch.from_numpy(array) for array in inputs]
    if compiled:
        yield "freezing", partial(torch.compile(model), *tensors)
        return
    yield "default", partial(model, *tensors)
    if tensors[0].dim() == 4:
        model = workloads.build(job.model).model.to(memory_format=torch.channels_last)
        yield "channels last", partial(model, tensors[0].contiguous(memory_format=torch.channels_last))


def _onnx_file(job: Job, workload: Workload) -> Path:
    import torch

    path = job.folder / "model.onnx"
    if not path.exists():
        torch.onnx.export(workload.model, workload.inputs, verbose=False).save(job.folder / "partial.onnx")
        (job.folder / "partial.onnx").rename(path)
    return path


def _prepare_onnxruntime(job: Job, workload: Workload) -> None:
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model = onnx_ir.load(_onnx_file(job, workload))
    if any(node.op_type == "Softmax" for node in model.graph):
        with contextlib.suppress(Exception):  # Its attention fusions fit only some models.
            onnx_ir.save(optimize_for_ort(model)[0], job.folder / "fused.onnx")


def _load_onnxruntime(job: Job, inputs: list[np.ndarray]) -> Variants:
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph, NotImplemented

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = job.threads, 4
    for path in sorted({job.folder / "model.onnx", *job.folder.glob("fused.onnx")}):
        with contextlib.suppress(Fail, InvalidGraph, NotImplemented):
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            feed = {entry.name: array for entry, array in zip(session.get_inputs(), inputs)}
            yield path.name, lambda session=session, feed=feed: session.run(None, feed)[0]


def _prepare_openvino(job: Job, workload: Workload) -> None:
    import openvino
    import torch

    _onnx_file(job, workload)
    with contextlib.suppress(Exception):  # Then the ONNX file is its only way in.
        program = torch.export.export(workload.model, workload.inputs)
        converted = openvino.convert_model(program, input=[list(tensor.shape) for tensor in workload.inputs])
        openvino.save_model(converted, job.folder / "openvino.xml", compress_to_fp16=False)


def _load_openvino(job: Job, inputs: list[np.ndarray]) -> Variants:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": job.threads}
    for path in [job.folder / "model.onnx", *job.folder.glob("openvino.xml")]:
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        yield path.name, lambda request=request: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _prepare_executorch(job: Job, workload: Workload) -> None:
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(workload.model, workload.inputs)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    (job.folder / "model.pte").write_bytes(lowered.to_executorch().buffer)


def _load_executorch(job: Job, inputs: list[np.ndarray]) -> Variants:
    import torch
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(job.threads)
    module = portable_lib._load_for_executorch(str(job.folder / "model.pte"))
    tensors = [*map(torch.from_numpy, inputs)]
    yield "xnnpack", lambda: module.forward(tensors)[0]


_DATA_TILING = ["--iree-opt-level=O2", "--iree-opt-data-tiling"]
_IREE_FLAGS = {
    "O3": ["--iree-opt-level=O3"],
    "data-tiling": _DATA_TILING,
    "im2col": [*_DATA_TILING, "--iree-global-opt-use-im2col-for-convs"],
    "early-tiling": [*_DATA_TILING, "--iree-opt-experimental-early-data-tiling"],
}


def _prepare_iree(job: Job, workload: Workload) -> None:
    import torch
    from iree.compiler.extras.fx_importer import FxImporter

    from torchkiln.runtime_bridge.compiling.targets import DEVICE_FLAGS, IREE_COMPILE

    for module in workload.model.modules():
        module._non_persistent_buffers_set.clear()  # Its importer finds only those in the state dict.
    table = torch.export.default_decompositions()
    batch_norms = [torch.ops.aten._native_batch_norm_legit, torch.ops.aten._native_batch_norm_legit_no_training]
    table.update(torch._decomp.get_decompositions(batch_norms))
    importer = FxImporter()
    importer.import_frozen_program(torch.export.export(workload.model, workload.inputs).run_decompositions(table))
    source = job.folder / "iree.mlirbc"
    with open(source, "wb") as file:
        importer.module_op.write_bytecode(file)
    common = [*DEVICE_FLAGS, "--iree-llvmcpu-stack-allocation-limit=4194304", f"--iree-llvmcpu-target-cpu={_cpu(job)}"]
    for name, flags in _IREE_FLAGS.items():
        if name != "im2col" or workload.inputs[0].dim() == 4:
            output = job.folder / f"iree-{name}.vmfb"
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run([IREE_COMPILE, source, "-o", output, *common, *flags], timeout=300)
    source.unlink()
    if not any(job.folder.glob("iree-*.vmfb")):
        raise RuntimeError("IREE compiles it with none of the flag sets")


def _load_iree(job: Job, inputs: list[np.ndarray]) -> Variants:
    import iree.runtime as rt

    rt.flags.parse_flags(f"--task_topology_max_group_count={job.threads}", "--task_worker_stack_size=8388608")
    config = rt.Config("local-task")
    arrays = [rt.asdevicearray(config.device, array) for array in inputs]
    for path in sorted(job.folder.glob("iree-*.vmfb")):
        main = rt.load_vm_module(rt.VmModule.mmap(config.vm_instance, str(path)), config).main
        yield path.stem, partial(main, *arrays)


def _cpu(job: Job) -> str:
    return "x86-64-v3" if job.avx2 else "host"


def _prepare_ours(job: Job, workload: Workload, name: str) -> None:
    import torch

    from torchkiln import aot

    dynamic = torch.export.ShapesCollection() if name == "dynamic" else None
    if dynamic is not None:
        dynamic[workload.inputs[0]] = dict.fromkeys(workload.free_axes, torch.export.Dim.DYNAMIC)
    with memory.Peak() as peak:
        start = time.perf_counter()
        exported = aot.export(
            workload.model, args=workload.inputs, dynamic_shapes=dynamic, external_weights=name == "external"
        )
        middle = time.perf_counter()
        artifact = exported.compile(target=_cpu(job), cache=False)
        seconds = {"export_seconds": middle - start, "compile_seconds": time.perf_counter() - middle}
    artifact.save(job.folder / f"{name}.vmfb")
    if name == "external":
        exported.save_weights(job.folder / "weights.irpa")
    weights = sum(tensor.nbytes for tensor in (*workload.model.parameters(), *workload.model.buffers()))
    (job.folder / f"{name}.json").write_text(json.dumps({**seconds, "peak_bytes": peak.bytes, "weight_bytes": weights}))


def _load_ours(job: Job, inputs: list[np.ndarray], name: str) -> Variants:
    import torchkiln

    weights = job.folder / "weights.irpa" if name == "external" else None
    yield "default", partial(torchkiln.load(job.folder / f"{name}.vmfb", threads=job.threads, weights=weights), *inputs)


def _load_backend(job: Job, inputs: list[np.ndarray], backend: str, freeze: bool = False) -> Variants:
    import torch

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    options = {"threads": job.threads, "freeze": freeze} if backend == "torchkiln" else None
    compiled = torch.compile(workloads.build(job.model).model, backend=backend, options=options)
    yield "default", partial(compiled, *map(torch.from_numpy, inputs))


def _load_optimized(job: Job, inputs: list[np.ndarray]) -> Variants:
    import torch

    import torchkiln

    optimized = torchkiln.optimize(workloads.build(job.model).model, threads=job.threads)
    yield "default", partial(optimized, *map(torch.from_numpy, inputs))


def _ours(name: str) -> Engine:
    return Engine(partial(_load_ours, name=name), partial(_prepare_ours, name=name))


PEERS = {
    "eager": Engine(partial(_load_torch, compiled=False)),
    "torch.compile": Engine(partial(_load_torch, compiled=True)),
    "onnxruntime": Engine(_load_onnxruntime, _prepare_onnxruntime, "onnxruntime"),
    "openvino": Engine(_load_openvino, _prepare_openvino, "openvino"),
    "executorch": Engine(_load_executorch, _prepare_executorch, "executorch"),
    "iree": Engine(_load_iree, _prepare_iree, "iree-base-compiler"),
}
ENGINES = {
    **PEERS,
    "torchkiln": _ours("static"),
    "torchkiln-dynamic": _ours("dynamic"),
    "torchkiln-external": _ours("external"),
    "optimize": Engine(_load_optimized),
    "backend": Engine(partial(_load_backend, backend="torchkiln")),
    "backend-frozen": Engine(partial(_load_backend, backend="torchkiln", freeze=True)),
    "inductor-default": Engine(partial(_load_backend, backend="inductor")),
}
