"""The stacked weights of a mixture of experts from transformers, as integer codes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchkiln.frontend.decompositions.experts import routed_linear
from torchkiln.quantization.borrowed import as_stored, is_plain_weight
from torchkiln.quantization.narrow import Codes

_STACKS = ("gate_up_proj", "up_proj", "down_proj")


def stacks_of(module: nn.Module) -> dict[str, Tensor]:
    """Its float weights as [expert, output, input], if it has transformers' common form for experts."""
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return {}
    found = {name: each for name, each in module.named_parameters(recurse=False) if name in _STACKS}
    if len(found) != 2 or any(not is_plain_weight(each) or each.dim() != 3 for each in found.values()):
        return {}
    return {name: found[name].mT if module.is_transposed else found[name] for name in _STACKS if name in found}


class NarrowStack(nn.Module):
    """A linear layer for each expert. Its codes are [expert, output, group, step]."""

    def __init__(self, experts: list[Codes]) -> None:
        super().__init__()
        for name, parts in zip(Codes._fields, zip(*experts, strict=True), strict=True):
            stack = None if parts[0] is None else torch.stack(parts)
            self.register_buffer(name, stack if stack is None or stack.dim() == 4 else stack[:, :, None])

    def forward(self, rows: Tensor, experts: Tensor) -> Tensor:
        return routed_linear(rows.float(), experts, self.codes, self.scales, self.offsets).to(rows.dtype)


class _NarrowExperts(nn.Module):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each token makes a row for each of its experts. Sorted by expert, rows share their pass over the weights."""
        experts, order = top_k_index.flatten().sort()

        def project(name: str, rows: Tensor) -> Tensor:
            result = getattr(self, name)(rows, experts)
            return result + getattr(self, f"{name}_bias")[experts] if self.has_bias else result

        rows = hidden_states[order // top_k_index.shape[-1]]
        rows = (
            self._apply_gate(project("gate_up_proj", rows)) if self.has_gate else self.act_fn(project("up_proj", rows))
        )
        rows = project("down_proj", rows)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, experts)
        places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0])).view(top_k_index.shape)
        return (rows[places] * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot name a class that `_narrow_class` made."""
        return _blank, (self.float_class,), self.__dict__


@functools.cache
def _narrow_class(float_class: Any) -> type:
    return type(f"Narrow{float_class.__name__}", (_NarrowExperts, float_class), {"float_class": float_class})


def _blank(float_class: Any) -> Any:
    return object.__new__(_narrow_class(float_class))


def make_narrow_experts(module: nn.Module, round_weight: Callable[[Tensor, bool], Codes]) -> None:
    """`round_weight` takes one expert's matrix, and whether that reads the module's own input."""
    for name, stack in stacks_of(module).items():
        narrow = NarrowStack([round_weight(matrix.contiguous(), name != "down_proj") for matrix in as_stored(stack)])
        delattr(module, name)
        module.add_module(name, narrow.eval())
    module.__class__ = _narrow_class(module.__class__)
