"""`flex_attention`, written out as products and a softmax around the user's functions, for the lowering to fuse."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _over_scores(function: Callable[..., Any], leading: int, captured: Sequence[Any]) -> Callable[..., Tensor]:
    """`function` takes `leading` scores, and then a batch, a head, a query and a key, each as a single number."""

    def mapped(*numbers: Tensor) -> Tensor:
        result = function(*numbers, *captured)
        return result[0] if isinstance(result, tuple | list) else result

    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (*[0] * leading, *(0 if each == axis else None for each in range(4))))
    return mapped


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """As in eager, a block mask counts by its function, not by its lists of blocks. The statistics are in base 2."""
    wide = torch.promote_types(query.dtype, torch.float32)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = query.to(wide) @ key.to(wide).mT * scale
    places = [torch.arange(size) for size in scores.shape]
    is_seen = _over_scores(block_mask[-1], 0, mask_captures)(*places)
    scores = _over_scores(score_mod, 1, score_captures)(scores, *places).to(wide).where(is_seen, -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype)
    return weights @ value.to(query.dtype), scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def mask_lookup(_function: Any, _layout: Any, name: Any = None, *operands: Tensor, **_: Any) -> Tensor:
    """`flat_apply` calls an opaque function. `create_block_mask` records each indexing of a captured tensor so."""
    if not (isinstance(name, str) and name.endswith(".ModIndex")):
        raise NotImplementedError("this higher-order op is not supported")
    return torch.ops.aten.index(operands[0], list(operands[1:])) if operands[1:] else operands[0]
