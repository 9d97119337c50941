"""Trains a small convolutional network on scikit-learn's handwritten digits, with a compiled training step."""

from __future__ import annotations

import math

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import torchkiln
from torchkiln import aot

BATCH = 32
EPOCHS = 12
LEARNING_RATE = 0.01


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.network(images), labels)


def main() -> float:
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target.astype(np.int64)
    images, test_images, labels, test_labels = train_test_split(images, labels, test_size=0.25, random_state=0)

    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
    )
    model = WithLoss(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    trainer = torchkiln.load(
        aot.export_training(model, images[:BATCH], labels[:BATCH], optimizer=optimizer, evaluate=False).compile()
    )

    shuffler = np.random.default_rng(0)
    for epoch in range(EPOCHS):
        trainer.set_learning_rate(LEARNING_RATE * (1 + math.cos(math.pi * epoch / EPOCHS)) / 2)
        batches = shuffler.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        losses = [trainer.step(images[batch], labels[batch]) for batch in batches]
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")

    model.load_state_dict(trainer.state_dict())
    predictions = network.eval()(torch.from_numpy(test_images)).argmax(1).numpy()
    accuracy = float(np.mean(predictions == test_labels))
    print(f"test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
