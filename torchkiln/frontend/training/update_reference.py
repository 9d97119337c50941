"""What the optimizer itself does with made-up gradients, kept until `compile` has an update to hold against it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkiln.common.timing import timed
from torchkiln.common.training import UPDATE
from torchkiln.frontend.isolation import PrivateDraws
from torchkiln.frontend.proof.differences import Difference
from torchkiln.frontend.proof.reference import StateReader, sampled
from torchkiln.frontend.tracing.methods import HeldTensor
from torchkiln.frontend.training.updating import Clipping

_PATTERN = torch.randn(65537, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
# Of the length of a weight's change. Muon orthogonalizes in bfloat16, and Lion takes signs of sums near zero.
_TOLERANCE = 0.1
_MOST_ELEMENTS = 1 << 22  # of a parameter that stands for others
_LAST_PLACES = 4  # of the weight itself, which a small change is rounded into


class UpdateReference:
    method, changes_state = UPDATE, True

    @timed("references")
    def __init__(self, optimizer: Any, trained: Sequence[HeldTensor], clipping: Clipping, is_separable: bool) -> None:
        """`trained` has each parameter that gets a gradient, in the order of the update's inputs.

        An optimizer that `is_separable` updates each by itself. Then a few stand for all, and the others get zeros.
        """
        self._types = [(held.tensor.shape, held.tensor.dtype) for held in trained]
        self._chosen = _representatives(self._types) if is_separable else range(len(trained))
        updated = {trained[number]: trained[number].tensor for number in self._chosen}
        listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # The twin's other parameters get no gradient, so they need no memory or state of their own.
        twins: dict[int, Any] = {id(each): torch.nn.Parameter(each.detach(), each.requires_grad) for each in listed}
        twins |= {id(state): state for state in optimizer.state.values() if is_separable}
        for parameter in updated.values():
            twins[id(parameter)] = torch.nn.Parameter(parameter.detach().clone())
            twins.pop(id(optimizer.state.get(parameter)), None)
        twin = object.__new__(type(optimizer))
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(optimizer).items() if k != "step"}, dict(twins)))
        for parameter, gradient in zip(updated.values(), clipping(*map(self._gradient, self._chosen)), strict=True):
            twins[id(parameter)].grad = gradient
        with PrivateDraws(), warnings.catch_warnings(action="ignore"):
            twin.step()
        self._changes = {
            held.names[0]: (sampled(parameter.detach()).clone(), sampled(twins[id(parameter)].detach()))
            for held, parameter in updated.items()
        }

    def _gradient(self, number: int) -> Tensor:
        shape, dtype = self._types[number]
        pattern = _PATTERN.roll(977 * number).to(dtype)
        return pattern.repeat(-(-shape.numel() // len(pattern)))[: shape.numel()].view(shape)

    def inputs(self) -> list[Any]:
        longest = max(shape.numel() for shape, _ in self._types)
        zeros = {dtype: torch.zeros(longest, dtype=dtype) for dtype in {dtype for _, dtype in self._types}}
        inputs = [zeros[dtype][: shape.numel()].view(shape) for shape, dtype in self._types]
        for number in self._chosen:
            inputs[number] = self._gradient(number)
        return inputs

    def first_difference(
        self, outputs: Sequence[Any], inputs: Sequence[Any], state: StateReader, precision: str
    ) -> Difference | None:
        for name, (before, after) in self._changes.items():
            wide = torch.complex128 if before.is_complex() else torch.float64
            error = (sampled(state(name)).to(wide) - after.to(wide)).norm().item()
            change, size = (after.to(wide) - before.to(wide)).norm().item(), before.to(wide).norm().item()
            if (
                after.isfinite().all()
                and not error <= _TOLERANCE * change + _LAST_PLACES * torch.finfo(before.dtype).eps * size
            ):
                return Difference(f"the update of {name}", error, error / (change or 1), False)
        return None


def _representatives(types: Sequence[tuple[torch.Size, torch.dtype]]) -> Sequence[int]:
    """The first and the last parameter of each shape and dtype, but for the largest."""
    limit = max(_MOST_ELEMENTS, min(shape.numel() for shape, _ in types))
    numbered = [(each, number) for number, each in enumerate(types) if each[0].numel() <= limit]
    return sorted({*dict(numbered).values(), *dict(reversed(numbered)).values()})
