"""How a model's names are written in MLIR."""

from __future__ import annotations

import re


def resource_name(name: str) -> str:
    """A weight's name as an identifier. MLIR adds a number where two come out alike."""
    return re.sub(r"^(?=[\d.])|[^\w.]", "_", name or "constant", flags=re.ASCII)
