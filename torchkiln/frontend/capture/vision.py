"""Forms of some of torchvision's functions that do not branch on sizes. The proof holds them against the originals."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend import torch_internals
from torchkiln.frontend.capture.builtins import SYMBOLIC_BUILTINS

_FEW_BOXES = 1000  # Up to this many, torchvision moves the classes apart in the boxes' own precision.
# Tests whose two branches give the same, and for which the one taken on False holds at every size.
_SHORTCUTS = {
    ("torchvision.ops.boxes", "batched_nms"): sympy.Rel,
    ("torchvision.transforms.functional", "resize"): sympy.Eq,
    ("torchvision.transforms.v2.functional._geometry", "resize_image"): sympy.Eq,
}


def is_shortcut(condition: torch.SymBool, caller: Any) -> bool:
    return isinstance(
        condition.node.expr, _SHORTCUTS.get((caller.f_globals.get("__name__"), caller.f_code.co_name), ())
    )


@contextlib.contextmanager
def without_branches() -> Iterator[None]:
    if "torchvision" not in sys.modules:
        yield
        return
    with torch_internals.torchvision_replaced(
        nms_by_class=_nms_by_class,
        resized_size=_resized_size,
        crop=_crop,
        center_crop=_center_crop,
        decode=_decode,
        builtins=SYMBOLIC_BUILTINS,
    ):
        yield


def _is_static(*sizes: Any) -> bool:
    return not any(isinstance(size, torch.SymInt) for size in sizes)


def _nms_by_class(_: Any, boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    def apart(corners: Tensor, span: Tensor) -> Tensor:
        largest = torch.cat([span.flatten(), span.new_full((1,), -torch.inf)]).amax()
        return corners + (classes.to(corners.dtype) * (largest + 1))[:, None]

    nms, count = torch.ops.torchvision.nms, boxes.shape[0]
    if statically_known_true(count <= _FEW_BOXES):
        return nms(apart(boxes, boxes), scores, threshold)
    # More boxes are suppressed class by class, which moving them apart equals in twice the precision.
    is_few = torch.full((count,), count) <= _FEW_BOXES
    wide = boxes.double()
    few = nms(apart(boxes, boxes)[places := is_few.nonzero()[:, 0]], scores[places], threshold)
    many = nms(apart(wide, 2 * wide.abs())[places := (~is_few).nonzero()[:, 0]], scores[places].double(), threshold)
    return torch.cat([few, many])


def _resized_size(original: Any, image_size: Any, size: Any, max_size: Any = None, **options: Any) -> list[Any]:
    if _is_static(*image_size):
        return original(image_size, size, max_size, **options)
    square = original((1, 1), size, max_size, **options)  # which checks the arguments
    if size is None:
        return [_not_tiny(max_size * side // torch.sym_max(*image_size)) for side in image_size]
    if len(size) > 1:
        return square
    sides = [torch.sym_max(size[0], size[0] * side // torch.sym_min(*image_size)) for side in image_size]
    if max_size is None:
        return sides
    return [_not_tiny(torch.sym_min(side, max_size * side // torch.sym_max(*sides))) for side in sides]


def _not_tiny(side: Any) -> Any:
    """One check, where later ops would each leave a guard."""
    torch.ops.aten._assert_async.msg(torch.full((), side) > 1, "the image is too narrow to be resized within max_size")
    return torch.sym_max(side, 2)


def _crop(original: Any, image: Tensor, top: Any, left: Any, height: Any, width: Any) -> Tensor:
    """What lies outside the image is zero."""
    if _is_static(top, left, height, width, *image.shape[-2:]):
        return original(image, top, left, height, width)
    rows, columns = torch.arange(height) + top, torch.arange(width) + left
    near = rows.clamp(0, image.shape[-2] - 1), columns.clamp(0, image.shape[-1] - 1)
    is_outside = (near[0] != rows)[:, None] | (near[1] != columns)
    return image.index_select(-2, near[0]).index_select(-1, near[1]).masked_fill(is_outside, 0)


def _center_crop(original: Any, image: Tensor, output_size: Any) -> Tensor:
    if _is_static(*image.shape[-2:]):
        return original(image, output_size)
    wanted = original(torch.empty(0, 1, 1), output_size).shape[-2:]

    def start(size: Any, length: int) -> Any:
        spare, lacking = torch.sym_max(size - length, 0), torch.sym_max(length - size, 0)
        return (spare + spare // 2 % 2) // 2 - lacking // 2  # Halves are rounded to even.

    return _crop(None, image, start(image.shape[-2], wanted[0]), start(image.shape[-1], wanted[1]), *wanted)


def _decode(original: Any, coder: Any, codes: Tensor, boxes: list[Tensor]) -> Tensor:
    if _is_static(*(each.shape[0] for each in boxes)):
        return original(coder, codes, boxes)
    references = torch.cat(boxes)
    width = codes.shape[-1] if codes.dim() == 2 else codes.numel() // references.shape[0]
    return coder.decode_single(codes.reshape(references.shape[0], width), references).unflatten(1, (width // 4, 4))
