"""Scores a data set on the workers of a local Ray. They run the compiled model without importing torch.

The loaded module travels to them as a pickle. Its weights stay in one file, whose pages all workers share.
"""

import os
import site
import sys
import tempfile
from pathlib import Path
from unittest import mock

# Read when Ray is imported: report no usage, and listen on the loopback address only.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import numpy as np  # noqa: E402
import ray  # noqa: E402
import torch  # noqa: E402

import torchkiln  # noqa: E402
from torchkiln import aot  # noqa: E402

WORKERS = 2


@ray.remote
class Scorer:
    def __init__(self, module):
        self.module = module

    def score(self, rows):
        return self.module(rows)

    def has_torch(self):
        return "torch" in sys.modules


def start_ray(folder):
    """Even with reporting off, Ray asks cloud metadata servers where it is, unless its home holds a cluster's file."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with mock.patch.dict(os.environ, HOME=str(folder), PYTHONUSERBASE=site.getuserbase()):
        ray.init("local", num_cpus=WORKERS, include_dashboard=False, object_store_memory=100 << 20)


def main(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).eval()
    data = torch.randn(10_000, 64)

    exported = aot.export(model, data[:8], dynamic_shapes=({0: torch.export.Dim("rows")},), external_weights=True)
    exported.save_weights(folder / "weights.irpa")
    module = torchkiln.load(exported.compile(), weights=folder / "weights.irpa", threads=1)

    start_ray(folder)
    try:
        scorers = [Scorer.remote(module) for _ in range(WORKERS)]
        batches = np.array_split(data.numpy(), 13)
        pending = [scorers[index % WORKERS].score.remote(batch) for index, batch in enumerate(batches)]
        scores = np.concatenate(ray.get(pending))
        with_torch = sum(ray.get([scorer.has_torch.remote() for scorer in scorers]))
    finally:
        ray.shutdown()

    np.testing.assert_allclose(scores, model(data).detach(), atol=1e-5)
    print(f"Scored {len(scores)} rows as eager does, on {WORKERS} workers, of which {with_torch} imported torch.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
