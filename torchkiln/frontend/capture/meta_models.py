"""Lets a model on the meta device be exported: for that time, its external weights have made-up values."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import pytree

_SPREAD = 0.02  # of a matrix's values, as transformers starts with
_STAGGER = 64  # elements between the starts of two matrices, so that they differ and stay aligned
_PATTERN = 1 << 20


def is_meta(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(each.is_meta for each in (*model.parameters(), *model.buffers()))


def with_memory(examples: Any) -> Any:
    """An example on the meta device stands for any tensor of its shape."""
    if not any(getattr(leaf, "is_meta", False) is True for leaf in pytree.tree_leaves(examples)):
        return examples
    return pytree.tree_map_only(Tensor, lambda x: _made_up(x) if x.is_meta else x, examples)


def _made_up(like: Tensor) -> Tensor:
    """Positive, as a variance must be, and a valid index. Masks are true."""
    if like.is_floating_point() or like.is_complex():
        values = torch.rand(like.shape, generator=torch.Generator().manual_seed(like.numel()), device="cpu") + 0.5
        return values.to(like.dtype)
    return torch.full(like.shape, like.dtype is torch.bool, dtype=like.dtype, device="cpu")


class _Matrices:
    """Overlapping windows of one array for each dtype, so that all of them take the memory of the largest."""

    def __init__(self, tensors: Collection[Tensor]) -> None:
        self._pools: dict[torch.dtype, Any] = {}
        self._length = max((each.numel() for each in tensors), default=0) + _STAGGER * len(tensors)
        self._start = 0

    def like(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in self._pools:
            pattern = torch.randn(
                min(self._length, _PATTERN + 7), generator=torch.Generator().manual_seed(0), device="cpu"
            )
            pool = (pattern * _SPREAD).to(tensor.dtype).repeat(-(-self._length // len(pattern)))
            self._pools[tensor.dtype] = pool.view(torch.uint8).numpy()
        self._start += _STAGGER
        window = self._pools[tensor.dtype][self._start * tensor.itemsize :][: tensor.nbytes]
        # Through NumPy it gets a storage of its own, and so is not taken for a weight that is tied to the others.
        return torch.from_numpy(window).view(tensor.dtype).view(tensor.shape)


@contextlib.contextmanager
def materialized(model: nn.Module, external: Collection[str]) -> Iterator[None]:
    """Within it, the model has no tensor on the meta device. Those named in `external` get their values at load."""
    members = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    missing = {name: tensor for name, tensor in members if tensor.is_meta}
    with contextlib.ExitStack() as stack:

        def put(name: str, tensor: Tensor) -> None:
            path, _, key = name.rpartition(".")
            table = torch_internals.table_holding(model.get_submodule(path), key)
            stack.callback(table.__setitem__, key, table[key])
            table[key] = tensor

        for name in [name for name in missing if name not in external]:
            put(name, _computed_buffer(model, name, missing.pop(name)))
        matrices, stand_ins = _Matrices(missing.values()), dict[Tensor, Tensor]()
        for name, tensor in missing.items():
            if tensor not in stand_ins and isinstance(tensor, nn.Parameter):
                is_matrix = tensor.dim() > 1 and tensor.is_floating_point() and tensor.numel()
                stand_ins[tensor] = nn.Parameter(
                    matrices.like(tensor) if is_matrix else _made_up(tensor), tensor.requires_grad
                )
            elif tensor not in stand_ins:
                stand_ins[tensor] = _made_up(tensor)
            put(name, stand_ins[tensor])
        yield


def _computed_buffer(model: nn.Module, name: str, like: Tensor) -> Tensor:
    """A buffer that no checkpoint holds, such as rotary frequencies. transformers' models can fill those in again."""
    path, _, key = name.rpartition(".")
    layer, ancestors = model.get_submodule(path), [path.rsplit(".", up)[0] for up in range(path.count(".") + 1)]
    fillers = (getattr(model.get_submodule(each), "_init_weights", None) for each in (*ancestors, ""))
    fill, table = next(filter(None, fillers), None), torch_internals.table_holding(layer, key)
    if isinstance(like, nn.Parameter) or name in model.state_dict():
        raise ExportError(f"{name} is on the meta device, so it has no values; export with external_weights=True")
    attempts = []
    for start in (0, 1) if fill else ():  # It has been filled in if the result does not depend on this.
        table[key] = torch.full(like.shape, start, dtype=like.dtype, device="cpu")
        try:
            fill(layer)  # type: ignore[misc]
            attempts.append(table[key])
        finally:
            table[key] = like
    if not attempts or attempts[0].is_meta or not torch.equal(*attempts):
        raise ExportError(
            f"the buffer {name} is on the meta device, and is not persistent, so no file of weights can give its "
            "values; assign it a real tensor before the export"
        )
    return attempts[0]
