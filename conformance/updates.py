"""Holds a change of state against eager's. Comparing the weights themselves would hide a small update that is wrong."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from conformance.comparing import assert_same

Named = Mapping[str, Tensor]


def assert_same_update(
    before: Named, actual: Named, expected: Named, *, share: float = 1e-3, at: str = "state"
) -> None:
    """Each tensor's change may be off by `share` of its largest change, and by the rounding of the tensor itself."""
    assert sorted(actual) == sorted(expected), f"{at}: the names differ"
    inexact = [name for name, tensor in expected.items() if tensor.is_floating_point() and tensor.numel()]
    changes = {name: expected[name].double() - before[name].double() for name in inexact}
    # A gradient that is zero by cancellation, as for a bias before a norm, is the rounding noise of the other ones.
    noise = share / 100 * max((float(change.abs().max()) for change in changes.values()), default=0)
    for name, tensor in expected.items():
        if name not in changes:
            assert_same(actual[name], tensor, at=f"{at}: {name}")
            continue
        assert actual[name].dtype == tensor.dtype, f"{at}: {name} is {actual[name].dtype}"
        rounding = 2 * torch.finfo(tensor.dtype).eps * float(tensor.abs().max())
        allowed = share * float(changes[name].abs().max()) + noise + rounding
        change = actual[name].double() - before[name].double()
        assert_same(change, changes[name], rtol=0, atol=allowed, at=f"{at}: the change of {name}")
