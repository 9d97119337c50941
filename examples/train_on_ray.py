"""Data-parallel training on the workers of a local Ray, which survives the loss of a worker.

Each worker accumulates the gradients of its share of a batch, gloo adds them up in place, and all update alike.
"""

import os
import tempfile
import uuid
from pathlib import Path

from score_on_ray import WORKERS, start_ray  # isort: skip  # It must set Ray up before Ray is imported.

import ray
import torch
import torch.distributed as dist
from torch import nn

import torchkiln
from torchkiln import aot

STEPS, STEPS_PER_CHECKPOINT, KILLED_IN_STEP = 12, 4, 6


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, rows, labels):
        return nn.functional.cross_entropy(self.layers(rows), labels)


@ray.remote
class Worker:
    def __init__(self, rank, rendezvous, artifact, checkpoint, done):
        self.trainer = torchkiln.load(artifact, threads=1)
        if checkpoint:
            self.trainer.load_checkpoint(checkpoint)
        self.trainer.manual_seed(done * WORKERS + rank)  # Dropout, in a model that has it, should differ by worker.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # On a cluster, name its network, and keep the files on a shared disk.
        dist.init_process_group("gloo", rendezvous.as_uri(), world_size=WORKERS, rank=rank)

    def step(self, rows, labels):
        loss = self.trainer.accumulate(rows, labels)
        dist.all_reduce(torch.from_numpy(self.trainer.accumulated))
        self.trainer.update()
        return float(loss)

    def save(self, path):
        self.trainer.save_checkpoint(path)

    def weights(self):
        return self.trainer.state_dict()


def train(folder, artifact, batches):
    """Returns each worker's weights. When one dies, all start again from the last checkpoint."""
    checkpoint, done, is_first_try = None, 0, True
    while True:
        rendezvous = folder / uuid.uuid4().hex
        workers = [Worker.remote(rank, rendezvous, artifact, checkpoint, done) for rank in range(WORKERS)]
        try:
            for step in range(done, STEPS):
                if is_first_try and step == KILLED_IN_STEP:
                    ray.kill(workers[1])
                shares = zip(*(tensor.chunk(WORKERS) for tensor in batches[step]))
                ray.get([worker.step.remote(*share) for worker, share in zip(workers, shares)])
                if (step + 1) % STEPS_PER_CHECKPOINT == 0:
                    ray.get(workers[0].save.remote(path := folder / f"step{step + 1}.safetensors"))
                    checkpoint, done = path, step + 1
            return ray.get([worker.weights.remote() for worker in workers])
        except ray.exceptions.RayError:
            if not is_first_try:
                raise
            print(f"A worker has died. Resuming after step {done}.")
            is_first_try = False
        finally:
            for worker in workers:
                ray.kill(worker)


def main(folder):
    torch.manual_seed(0)
    model, artifact = Classifier(), folder / "trainer.vmfb"
    batches = [(rows, rows[:, :4].argmax(1)) for rows in torch.randn(STEPS, 32, 16)]
    optimizer, size = torch.optim.AdamW(model.parameters(), lr=0.01), torch.export.Dim("size")
    options = {"max_grad_norm": 0.5, "dynamic_shapes": ({0: size}, {0: size}), "evaluate": False}
    aot.export_training(model, *batches[0], optimizer=optimizer, **options).compile(artifact)

    start_ray(folder)
    try:
        weights = train(folder, artifact, batches)
    finally:
        ray.shutdown()

    alone = torchkiln.load(artifact)
    for batch in batches:
        alone.step(*batch)
    torch.testing.assert_close(weights[0], weights[1], rtol=0, atol=0)
    torch.testing.assert_close(weights[0], alone.state_dict())
    print(f"{WORKERS} workers ended with the weights that one gets on the joined batches.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
