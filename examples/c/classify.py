"""Saves an image classifier as the C library that classify.c calls.

python examples/c/classify.py
cc -I. examples/c/classify.c classifier/*.c classifier/*.o -pthread -lm -o classify
./classify picture.ppm
"""

import argparse
from pathlib import Path

import torch
import transformers
from torch import nn

from torchkiln import aot


class Classifier(nn.Module):
    """Resizing and normalizing are compiled too, so the C program passes pixels as its file holds them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.deviation = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        image = nn.functional.interpolate(pixels.permute(2, 0, 1)[None] / 255, (224, 224), mode="bilinear")
        chances, classes = self.model((image - self.mean) / self.deviation).logits[0].softmax(0).topk(3)
        return chances, classes


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name on Hugging Face, or a folder")
    parser.add_argument("--target", default="host")
    options = parser.parse_args(arguments)

    model = transformers.AutoModelForImageClassification.from_pretrained(options.model)
    sizes = {0: torch.export.Dim("height", min=2, max=16384), 1: torch.export.Dim("width", min=2, max=16384)}
    example = torch.randint(256, (480, 640, 3), dtype=torch.uint8)
    exported = aot.export(Classifier(model).eval(), example, dynamic_shapes=(sizes,))
    exported.save_library("classifier", target=options.target)
    labels = (model.config.id2label[number] for number in range(model.config.num_labels))
    Path("classifier/labels.txt").write_text("".join(f"{label}\n" for label in labels), "utf-8")


if __name__ == "__main__":
    main()
