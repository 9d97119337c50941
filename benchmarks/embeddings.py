"""`SentenceTransformer.encode` on 1,000 sentences of mixed length, with each engine as its network.

The ONNX and OpenVINO back ends of sentence-transformers come through Optimum, which needs transformers 4. What they do
is done here directly: the library tokenizes, sorts, pads and pools, and the runtime takes the place of `forward`.
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers.modeling_outputs import BaseModelOutput

import torchkiln
from benchmarks import report
from benchmarks.race import TOLERANCE
from torchkiln.common.progress import step

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WORDS = (
    "the a of and to in that it was for on with as at by from they we river market engine winter letter harbour garden "
    "teacher bridge morning report village machine opened carried noticed repaired followed explained quiet narrow "
    "unexpected careful northern eventually throughout photosynthesis parliamentary"
).split()

Runtime = Callable[[dict[str, np.ndarray]], np.ndarray]


def sentences(count: int) -> list[str]:
    """Log-normal lengths, as prose has: half are under 16 words, and the longest have 120."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(16), 0.7, count).clip(2, 120).astype(int)
    return [" ".join(random.choice(_WORDS, length)).capitalize() + "." for length in lengths]


class _HiddenStates(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.network(**dict(zip(self.names, inputs))).last_hidden_state


def _onnxruntime(path: Path, threads: int) -> Runtime:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def _openvino(path: Path, threads: int) -> Runtime:
    os.environ.setdefault("CI", "true")  # which turns its telemetry off
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def _peers(model: SentenceTransformer, folder: Path, threads: int) -> dict[str, SentenceTransformer]:
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    example = model.tokenizer(sentences(2), padding=True, return_tensors="pt")
    names, sizes = list(example), {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    network = _HiddenStates(model.transformers_model, names).eval()
    plain, fused = folder / "model.onnx", folder / "fused.onnx"
    shapes = ((sizes,) * len(names),)
    torch.onnx.export(network, tuple(example.values()), input_names=names, dynamic_shapes=shapes, verbose=False).save(
        plain
    )
    onnx_ir.save(optimize_for_ort(onnx_ir.load(plain))[0], fused)

    def running_on(runtime: Runtime) -> SentenceTransformer:
        def forward(**given: Any) -> BaseModelOutput:
            return BaseModelOutput(torch.from_numpy(runtime({name: given[name].numpy() for name in names})))

        twin = copy.deepcopy(model)
        twin.transformers_model.forward = forward
        return twin

    return {
        "onnxruntime": running_on(_onnxruntime(plain, threads)),
        "onnxruntime, fused": running_on(_onnxruntime(fused, threads)),
        "openvino": running_on(_openvino(plain, threads)),
    }


def measure(threads: int, rounds: int, count: int = 1000) -> str:
    torch.set_num_threads(threads)
    model, texts = SentenceTransformer(MODEL, device="cpu"), sentences(count)
    with step("Preparing the peers"), tempfile.TemporaryDirectory() as folder:
        peers = _peers(model, Path(folder), threads)
    engines = {"eager": model, **peers, "torchkiln": torchkiln.optimize(model, threads=threads)}
    expected = model.encode(texts[:64])
    for name, engine in engines.items():
        if (error := abs(engine.encode(texts[:64]) - expected).max()) > TOLERANCE * abs(expected).max():
            raise RuntimeError(f"{name} differs from eager by {error:.2g}")
    times: dict[str, list[float]] = {name: [] for name in engines}
    with step("Measuring"):
        for _ in range(rounds):
            for name, engine in engines.items():
                time.sleep(0.25)  # so that the last one's threads stop spinning
                start = time.perf_counter()
                engine.encode(texts)
                times[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(each) for name, each in times.items()}
    best = min(seconds[name] for name in peers)
    rows = [[name, f"{each:.2f}", f"{count / each:.0f}", f"{each / best:.2f}"] for name, each in seconds.items()]
    table = report.table(["Engine", "seconds", "sentences a second", "over the fastest peer"], rows)
    method = (
        f"`encode` of {MODEL} on {count:,} sentences of 2 to 120 words, in f32 and batches of 32; medians of {rounds} "
        "turns. ONNX Runtime and OpenVINO run an export of the network under sentence-transformers' own loop."
    )
    return (
        f"{table}\n\n{method} {report.machine(threads, ['torch', 'sentence-transformers', 'onnxruntime', 'openvino'])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--publish", action="store_true", help="write the table into docs/performance.md")
    options = parser.parse_args()
    print(text := measure(options.threads, options.rounds, options.sentences))
    if options.publish:
        report.publish("embeddings", text)


if __name__ == "__main__":
    main()
