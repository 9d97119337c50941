"""Compiles a pretrained ResNet-18, and shows its agreement with eager PyTorch and its speed beside eager's."""

import statistics
import sys
import time
import timeit

import torchkiln
from torchkiln.common.progress import step

MODEL = "timm/resnet18.a1_in1k"

with step("Importing PyTorch"):
    import timm
    import torch

    from torchkiln import aot

with step(f"Fetching {MODEL}"):
    model = timm.create_model(f"hf-hub:{MODEL}", pretrained=True).eval()
image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))

with step("Exporting"):
    exported = aot.export(model, image)
with step("Compiling"):
    artifact = exported.compile()
run = torchkiln.load(artifact)

torch.set_num_threads(run.threads)
times = {model: [], run: []}
with step("Timing"), torch.inference_mode():
    error = (run(image) - model(image)).abs().max().item()
    for _ in range(5):
        for candidate, samples in times.items():
            time.sleep(0.1)  # PyTorch's threads spin for a while after a call.
            samples += timeit.repeat(lambda candidate=candidate: candidate(image), number=1, repeat=8)

eager, ours = (statistics.median(samples) * 1e3 for samples in times.values())
print(f"Largest difference from eager: {error:.1e}")
print(f"Eager:     {eager:5.1f} ms on {run.threads} threads")
print(f"torchkiln: {ours:5.1f} ms, {eager / ours:.1f} times as fast")
sys.exit(0 if error < 1e-4 else "The results differ by more than 1e-4.")
