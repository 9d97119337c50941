"""int8 against our f32 and against the peers' int8, and bf16."""

from __future__ import annotations

import importlib.util
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchkiln
from benchmarks import report, workloads
from benchmarks.turns import median_milliseconds
from benchmarks.workloads import Workload
from torchkiln import aot
from torchkiln.common.progress import step

NETWORKS = ("resnet50", "mobilenet_v2", "minilm", "bert")
_WORST_ERROR = 0.75  # a peer's variant that is further from float than this does not count

Variants = Iterator[tuple[str, Callable[[], Any]]]


def _error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected))


def _onnx_files(workload: Workload, folder: Path) -> list[Path]:
    """The float model as ONNX Runtime's own tools quantize it: statically, and a transformer also dynamically."""
    from onnxruntime import quantization as tools

    exported, plain, static, dynamic = (folder / f"{name}.onnx" for name in ("model", "plain", "static", "dynamic"))
    torch.onnx.export(workload.model, workload.inputs, input_names=["x"], verbose=False).save(exported)
    tools.quant_pre_process(exported, plain, skip_symbolic_shape=True)

    class Reader(tools.CalibrationDataReader):
        batches = iter([{"x": workload.inputs[0].numpy()}])

        def get_next(self) -> Any:
            return next(self.batches, None)

    is_text = not workload.inputs[0].is_floating_point()
    options = {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gemm"] if is_text else None}
    tools.quantize_static(plain, static, Reader(), activation_type=tools.QuantType.QUInt8, **options)
    if not is_text:
        return [static]
    tools.quantize_dynamic(plain, dynamic, **options)
    return [static, dynamic]


def _peers(workload: Workload, folder: Path, threads: int, avx2: bool) -> Variants:
    import onnxruntime
    import openvino

    x, core = workload.inputs[0].numpy(), openvino.Core()
    files = _onnx_files(workload, folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for path in [] if avx2 else files:  # It cannot be held to AVX2.
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        yield f"onnxruntime {path.stem}", lambda session=session: session.run(None, {"x": x})[0]
    models = {"from ONNX": core.read_model(files[0])}
    if importlib.util.find_spec("nncf"):
        os.environ["NNCF_CI"] = "1"  # it reports usage over the network otherwise
        import nncf

        kind = None if x.dtype.kind == "f" else nncf.ModelType.TRANSFORMER
        plain = core.read_model(folder / "model.onnx")
        models["NNCF"] = nncf.quantize(plain, nncf.Dataset([x]), model_type=kind, subset_size=1)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    for name, model in models.items():
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        yield f"openvino {name}", lambda request=request: request.infer([x], share_inputs=True, share_outputs=True)[0]


def _ours(model: Any, workload: Workload, threads: int, **options: Any) -> tuple[Callable[[], Any], int]:
    artifact = aot.export(model, args=workload.inputs).compile(**options)
    return partial(torchkiln.load(artifact, threads=threads), *workload.inputs), len(artifact.map_memory())


def _int8_row(name: str, threads: int, rounds: int, avx2: bool) -> tuple[list[str], float]:
    """The row, and our time over the faster peer's."""
    workload, target = workloads.build(name), "x86-64-v3" if avx2 else "host"
    floats, float_size = _ours(workload.model, workload, threads, target=target)
    integers, size = _ours(torchkiln.quantize(workload.model, [workload.inputs]), workload, threads, target=target)
    with tempfile.TemporaryDirectory() as folder:
        calls = {"f32": floats, "int8": integers, **dict(_peers(workload, Path(folder), threads, avx2))}
    errors = {label: _error(call(), floats()) for label, call in calls.items()}
    times = median_milliseconds({label: calls[label] for label in calls if errors[label] <= _WORST_ERROR}, rounds)
    peers = [
        min((label for label in times if label.startswith(peer)), key=times.__getitem__, default=None)
        for peer in ("onnxruntime", "openvino")
    ]
    ratio = times["int8"] / min(times[label] for label in peers if label)
    cells = [f"{times[label]:.2f} ({errors[label]:.3f})" if label else "" for label in ("int8", *peers)]
    gains = f"{times['f32'] / times['int8']:.2f}", f"{ratio:.2f}", f"{size / float_size:.0%}"
    return [name, f"{times['f32']:.2f}", *cells, *gains], ratio


def _int8(names: Sequence[str], threads: int, rounds: int, avx2: bool) -> str:
    rows, ratios = zip(*(_int8_row(name, threads, rounds, avx2) for name in names))
    header = ["ms (error)", "f32", "int8", "onnxruntime int8", "openvino int8", "speed-up", "over best peer", "size"]
    mean = statistics.geometric_mean(ratios)
    return f"{report.table(header, rows)}\n\nOur int8 time over the faster peer's is {mean:.2f} in geometric mean."


def _bfloat16(threads: int, rounds: int) -> str:
    workload = workloads.build("bert")
    try:
        narrow, _ = _ours(workload.model, workload, threads, precision="bf16")
    except torchkiln.ArgumentError:
        return "bf16 is not measured: this CPU has no bf16 dot products."
    floats, _ = _ours(workload.model, workload, threads)
    times = median_milliseconds({"f32": floats, "bf16": narrow}, rounds)
    cells = f"{times['f32']:.1f}", f"{times['bf16']:.1f}", f"{times['f32'] / times['bf16']:.2f}"
    return report.table(
        ["ms", "f32", "bf16", "speed-up", "error"], [["bert", *cells, f"{_error(narrow(), floats()):.4f}"]]
    )


def measure(threads: int, rounds: int, names: Sequence[str] = (), avx2: bool = False) -> str:
    """`names` may hold workloads and "bf16". With `avx2`, no engine uses VNNI."""
    names, parts = names or [*NETWORKS, "bf16"], []
    if networks := [name for name in names if name in workloads.WORKLOADS]:
        with step("Measuring int8"):
            parts.append(_int8(networks, threads, rounds, avx2))
    if "bf16" in names and not avx2:
        with step("Measuring bf16"):
            parts.append(_bfloat16(threads, rounds))
    method = (
        "An error is the norm of the difference from our f32 result over that result's norm. The int8 networks have "
        "random weights, and every engine's are calibrated on the timed input."
    )
    machine = report.machine(threads, ["torchao", "onnxruntime", "openvino"])
    return "\n\n".join([*parts, f"{machine} Held to AVX2." if avx2 else f"{method} {machine}"])
