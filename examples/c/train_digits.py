"""Saves a training step as the C library that train_digits.c calls, and scikit-learn's handwritten digits for it.

python examples/c/train_digits.py
cc -I. examples/c/train_digits.c digits/*.c digits/*.o -pthread -lm -o train_digits
./train_digits 12
"""

import argparse

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from torchkiln import aot

BATCH = 32


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
        )

    def forward(self, records: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A record is 64 pixels from 0 to 16, and a label. Returns the loss, and how many answers are right."""
        scores, labels = self.network(records[:, :64].view(-1, 1, 8, 8) / 16), records[:, 64].long()
        return nn.functional.cross_entropy(scores, labels), (scores.argmax(1) == labels).sum()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="host")
    options = parser.parse_args(arguments)

    digits = load_digits()
    records = np.random.default_rng(0).permutation(np.column_stack([digits.data, digits.target]).astype(np.uint8))
    torch.manual_seed(0)
    model = Digits()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    aot.export_training(model, records[:BATCH], optimizer=optimizer).save_library("digits", target=options.target)
    records.tofile("digits/records.bin")


if __name__ == "__main__":
    main()
