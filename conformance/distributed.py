"""DistributedDataParallel over gloo on `torch.compile(backend="torchkiln")`: `python -m conformance.distributed`.

Two processes on this machine must take the steps that eager takes on their joined batches.
"""

from __future__ import annotations

import copy
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from conformance.updates import assert_same_update

_WORKERS = 2


def _work(rank: int, rendezvous: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous.as_uri(), world_size=_WORKERS, rank=rank)
    torch.manual_seed(0)
    eager = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    options = {"backend": "torchkiln", "options": {"threads": 1}}
    inside, outside = copy.deepcopy(eager), copy.deepcopy(eager)
    models = [
        (eager, eager, slice(None)),
        (inside, DistributedDataParallel(torch.compile(inside, **options)), slice(rank, None, _WORKERS)),
        (outside, torch.compile(DistributedDataParallel(outside), **options), slice(rank, None, _WORKERS)),
    ]
    for batch in torch.randn(3, 12, 8):
        before = copy.deepcopy(eager.state_dict())
        for model, wrapped, share in models:
            model.zero_grad()
            wrapped(batch[share]).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            assert_same_update(before, model.state_dict(), eager.state_dict())
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_work, (Path(folder, "rendezvous"),), _WORKERS, start_method="fork")
    print("Both orders of torch.compile and DistributedDataParallel follow eager.")
