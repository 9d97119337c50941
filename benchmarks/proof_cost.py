"""What the two checks against eager add to a build, in CPU time: `python -m benchmarks.proof_cost`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import torch
import torchvision
import transformers
from torch import nn

from torchkiln import aot


class _Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(14400, 10)
        )

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(images), labels)


def _exports() -> dict[str, Callable[..., aot.ExportOutput]]:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=2, intermediate_size=1536)
    bert, tokens = transformers.BertModel(config).eval(), torch.randint(1000, (2, 128))
    sizes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
    trained, batch = _Classifier(), (torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
    return {
        "ResNet-18": functools.partial(aot.export, torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)),
        "BERT, 2 layers, dynamic": functools.partial(aot.export, bert, tokens, dynamic_shapes=sizes),
        "a small CNN's training step": functools.partial(aot.export_training, trained, *batch, optimizer=optimizer),
    }


def _build_seconds(export: Callable[..., aot.ExportOutput], verify: bool) -> float:
    """The compiler's process counts too."""
    start = sum(os.times()[:4])
    export(verify=verify).compile(cache=False)
    return sum(os.times()[:4]) - start


def main() -> None:
    aot.export(nn.Linear(2, 2), torch.ones(2))  # loads what every export needs
    for name, export in _exports().items():
        # The first export of a model also fills PyTorch's caches, so the checks' share is if anything too high.
        checked, total = _build_seconds(export, verify=True), _build_seconds(export, verify=False)
        added = checked - total
        print(f"{name}: {total:.1f} s without the checks, which add {added:.1f} s ({added / total:.0%})", flush=True)


if __name__ == "__main__":
    main()
