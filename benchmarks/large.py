"""Models of over 4 GiB export, run, and match eager: `make large`. It needs about 16 GB of memory and 15 of disk."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click
import torch
from torch import nn

import torchkiln
from benchmarks import memory
from torchkiln import aot
from torchkiln.common.progress import step


def _many_layers() -> tuple[nn.Module, torch.Tensor]:
    layers = [layer for _ in range(17) for layer in (nn.Linear(8192, 8192), nn.LayerNorm(8192))]
    return nn.Sequential(*layers), torch.randn(2, 8192)


def _one_table() -> tuple[nn.Module, torch.Tensor]:
    """A single tensor whose end lies past any 32-bit offset."""
    table = nn.Embedding.from_pretrained(torch.rand(1_100_000, 1024))
    return nn.Sequential(table, nn.Linear(1024, 8)), torch.tensor([0, 600_000, 1_099_999])


MODELS = {"layers": _many_layers, "table": _one_table}


@click.command()
@click.argument("name", type=click.Choice(list(MODELS)))
@click.option("--external", is_flag=True, help="Keep the weights outside the artifact.")
def main(name: str, external: bool) -> None:
    torch.manual_seed(0)
    with step("Building"):
        model, x = MODELS[name]()
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "weights.safetensors") if external else None
        with step("Exporting"):
            exported = aot.export(model.eval(), x, external_weights=external)
        with step("Compiling"), memory.Peak() as peak:
            artifact = exported.compile(cache=False)
            if weights is not None:
                exported.save_weights(weights)
        with step("Loading"):
            run = torchkiln.load(artifact, weights=weights)
        with step("Running"), torch.no_grad():
            torch.testing.assert_close(run(x), model(x), rtol=1e-3, atol=1e-3)
    size = sum(parameter.nbytes for parameter in model.parameters()) / 1e9
    print(f"{size:.1f} GB of weights match eager. Exporting and compiling took up to {peak.bytes / 1e9:.1f} GB.")


if __name__ == "__main__":
    main()
