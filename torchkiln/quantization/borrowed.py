"""Weights that stay where they are, such as in a mapped bf16 checkpoint, while their model computes in f32.

A model of them can be run, copied and quantized with no more than one layer in f32 at a time.
"""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchkiln.common.files import system_errors

View = Callable[[Tensor], Tensor]


@dataclass
class _Loan:
    """What a weight and all its views read."""

    tensor: Tensor
    is_copied: bool = False

    def make_writable(self) -> None:
        if not self.is_copied:
            self.tensor, self.is_copied = self.tensor.to(torch.float32, copy=True), True


class Borrowed(Tensor):
    """An f32 tensor that widens its source for each op, and takes a copy of its own before it is first written."""

    loan: _Loan
    view_of: View

    def __new__(cls, loan: _Loan, view_of: View = Tensor.detach) -> Borrowed:
        like = view_of(loan.tensor)
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), like.storage_offset(), dtype=torch.float32)
        self.loan, self.view_of = loan, view_of
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _parameter(as_stored(self).clone() if self.loan.is_copied else as_stored(self))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        if op._schema.is_mutable:
            pytree.tree_map_only(cls, lambda written: written.loan.make_writable(), (first, kwargs))
        elif op is torch.ops.aten.embedding.default:
            return op(as_stored(first), *rest, **kwargs).float()
        elif op.is_view and isinstance(first, cls) and op is not torch.ops.aten.view.dtype:
            return first._viewed(lambda whole: op(first.view_of(whole), *rest, **kwargs))
        args, kwargs = pytree.tree_map_only(cls, lambda each: as_stored(each).float(), (args, kwargs))
        return op(*args, **kwargs)

    def _viewed(self, views_of: Callable[[Tensor], Any]) -> Borrowed | list[Borrowed]:
        if isinstance(views := views_of(self.loan.tensor), Tensor):
            return Borrowed(self.loan, views_of)
        return [Borrowed(self.loan, lambda whole, at=at: views_of(whole)[at]) for at in range(len(views))]  # type: ignore[misc]


def as_stored(weight: Tensor) -> Tensor:
    """The weight's values without a copy, in whichever float type they have. They are not to be written."""
    return weight.view_of(weight.loan.tensor) if isinstance(weight, Borrowed) else weight.detach()


def is_plain_weight(weight: object) -> bool:
    """Unlike one that is quantized already."""
    return type(weight) in (nn.Parameter, Borrowed)


def borrow_matrices(model: nn.Module) -> None:
    _replace(model, lambda each: _parameter(each.detach()) if each.dim() > 1 and each.is_floating_point() else each)


def copy_borrowed(model: nn.Module) -> None:
    """Gives the model ordinary weights again."""
    _replace(
        model,
        lambda each: nn.Parameter(as_stored(each).to(torch.float32, copy=True)) if isinstance(each, Borrowed) else each,
    )


def move_to_a_file(module: nn.Module) -> None:
    """Maps its buffers from a file, whose pages the system can drop. It has no name, so it is never left behind."""
    # Wider types come first, which keeps each one aligned.
    buffers = sorted((each for each in module.buffers() if each.numel()), key=lambda each: -each.itemsize)
    with system_errors(f"cannot keep quantized weights in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as file:
        for buffer in buffers:
            file.write(buffer.flatten().view(torch.uint8).numpy().data)
        file.flush()
        mapped, start = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), 0
    for buffer in buffers:
        buffer.data = torch.frombuffer(mapped, dtype=buffer.dtype, count=buffer.numel(), offset=start).view(
            buffer.shape
        )
        start += buffer.nbytes


def _parameter(source: Tensor) -> nn.Parameter:
    return nn.Parameter(Borrowed(_Loan(source)), requires_grad=False)


def _replace(model: nn.Module, replacement: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Weights that were tied stay so."""
    new = {weight: replacement(weight) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[weight])
