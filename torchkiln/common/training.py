"""What the export of a training step and the loop around it agree on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchkiln.common.signature import Tree

EXTRA = "training"  # the key among an artifact's extras

# Forward and backward are compiled once, as GRADIENTS, which changes nothing. Beside the gradients it returns the new
# values of the model's buffers, and the two other functions take its outputs by name.
GRADIENTS, COMMIT, UPDATE = "gradients", "step.commit", "step.update"
STEP, ACCUMULATE, EVALUATE = "step", "accumulate", "evaluate"


@dataclass
class TrainingPlan:
    """All names are those of state."""

    frozen: list[str] = field(default_factory=list)  # the model's tensors that no method changes
    counters: list[str] = field(default_factory=list)  # they only tell the first update from later ones
    positive: list[str] = field(default_factory=list)  # settings for which the optimizer takes another path at zero
    fixed: dict[str, float] = field(default_factory=dict)  # settings that are compiled in
    results: Tree | None = None  # all that the model returns, if a step keeps it
    no_evaluation: str = ""  # why there is no method `evaluate`


def setting_name(group: int, key: str, position: int | None = None) -> str:
    return f"param_groups.{group}.{key}" + ("" if position is None else f".{position}")


def numeric_settings(groups: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The numbers in an optimizer's parameter groups."""
    found: dict[str, float] = {}
    for index, group in enumerate(groups):
        for key, value in group.items():
            items = enumerate(value) if isinstance(value, tuple | list) else [(None, value)]
            if key != "params":
                found |= {setting_name(index, key, at): float(item) for at, item in items if hasattr(item, "__float__")}
    return found
