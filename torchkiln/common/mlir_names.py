"""How a model's names are written in MLIR."""

from __future__ import annotations

import re

TUNED = "torchkiln.tuned"  # on a module that has only our own kernels
ALLOCATED = "torchkiln.allocated"  # on one whose host code is commands, on memory that is already laid out
ZEROS = "torchkiln.zeros"  # on an allocation that must start as zeros, though no command clears it


def resource_name(name: str) -> str:
    """A weight's name as an identifier. MLIR adds a number where two come out alike."""
    return re.sub(r"^(?=[\d.])|[^\w.]", "_", name or "constant", flags=re.ASCII)
