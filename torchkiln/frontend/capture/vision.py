"""Forms of some of torchvision's functions that do not branch on sizes. The proof holds them against the originals."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from torchkiln.frontend import torch_patches
from torchkiln.frontend.capture.builtins import SYMBOLIC_BUILTINS

_FEW_BOXES = 1000  # Up to this many, torchvision moves the classes apart in the boxes' own precision.
_LEAST_SIDE = 129  # A detector's coarsest level, of stride 128, then has two pixels.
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
    with torch_patches.torchvision_replaced(
        nms_by_class=_nms_by_class,
        resized_size=_resized_size,
        crop=_crop,
        center_crop=_center_crop,
        detector_resize=_detector_resize,
        detector_batch=_detector_batch,
        decode=_decode,
        ssd_detections=_ssd_detections,
        builtins=SYMBOLIC_BUILTINS,
    ):
        yield


def _is_static(*sizes: Any) -> bool:
    return not any(isinstance(size, torch.SymInt) for size in sizes)


torch.library.define("torchkiln::nms_in_groups", "(Tensor boxes, Tensor scores, Tensor groups, float most) -> Tensor")


@torch.library.impl("torchkiln::nms_in_groups", "cpu")
def _nms_in_groups(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    stays = torch.zeros_like(scores, dtype=torch.bool)
    for group in groups.unique():
        (members,) = (groups == group).nonzero(as_tuple=True)
        stays[members[torch.ops.torchvision.nms(boxes[members], scores[members], threshold)]] = True
    order = scores.argsort(stable=True, descending=True)
    return order[stays[order]]


@torch.library.register_fake("torchkiln::nms_in_groups")
def _(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _nms_by_class(_: Any, boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    boxes, scores = boxes.detach(), scores.detach()
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).amax()
    apart = boxes + (classes.to(boxes.dtype) * (largest + 1))[:, None]
    if statically_known_true(boxes.shape[0] <= _FEW_BOXES):
        return torch.ops.torchvision.nms(apart, scores, threshold)
    is_many = torch.full((), boxes.shape[0]) > _FEW_BOXES  # which are suppressed class by class
    return torch.ops.torchkiln.nms_in_groups(boxes.where(is_many, apart), scores, classes * is_many, threshold)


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


def _detector_resize(original: Any, image: Tensor, least: int, most: int, target: Any, fixed_size: Any) -> Any:
    if fixed_size is None and not _is_static(*(sides := image.shape[-2:])):
        scale = torch.sym_min(least / torch.sym_min(*sides), most / torch.sym_max(*sides))
        fixed_size = [_at_least(torch.sym_int(side * scale), _LEAST_SIDE) for side in reversed(sides)]
    return original(image, least, most, target, fixed_size)


def _at_least(side: Any, least: int) -> Any:
    """One guard, from which those of every later layer follow. An example that is smaller sets the bound itself."""
    least = min(least, optimization_hint(side))
    torch._check(side >= least)
    return torch.sym_max(side, least)


def _detector_batch(original: Any, transform: Any, images: list[Tensor], size_divisible: int = 32) -> Tensor:
    if _is_static(*(side for image in images for side in image.shape)):
        return original(transform, images, size_divisible)
    largest = (functools.reduce(torch.sym_max, [image.shape[axis] for image in images]) for axis in (-2, -1))
    height, width = ((side + size_divisible - 1) // size_divisible * size_divisible for side in largest)
    return torch.stack([_crop(None, image, 0, 0, height, width) for image in images])


def _decode(original: Any, coder: Any, codes: Tensor, boxes: list[Tensor]) -> Tensor:
    if _is_static(*(each.shape[0] for each in boxes)):
        return original(coder, codes, boxes)
    references = torch.cat(boxes)
    width = codes.shape[-1] if codes.dim() == 2 else codes.numel() // references.shape[0]
    return coder.decode_single(codes.reshape(references.shape[0], width), references).unflatten(1, (width // 4, 4))


def _ssd_detections(
    _: Any, model: Any, outputs: dict[str, Tensor], anchors: list[Tensor], shapes: list[Any]
) -> list[dict[str, Tensor]]:
    """All classes at once. The original's loop gives each class sizes of its own, and takes minutes to trace."""
    box_ops = sys.modules["torchvision.ops.boxes"]

    def detect(codes: Tensor, scores: Tensor, references: Tensor, shape: Any) -> dict[str, Tensor]:
        boxes = box_ops.clip_boxes_to_image(model.box_coder.decode_single(codes, references), shape)
        by_class = scores[:, 1:].T
        passing = by_class.where(by_class > model.score_thresh, -torch.inf)
        best, places = passing.topk(torch.sym_min(model.topk_candidates, passing.shape[1]))
        classes, ranks = (best > model.score_thresh).nonzero().unbind(1)
        found = {"boxes": boxes[places[classes, ranks]], "scores": best[classes, ranks], "labels": classes + 1}
        kept = box_ops.batched_nms(*found.values(), model.nms_thresh)[: model.detections_per_img]
        return {name: values[kept] for name, values in found.items()}

    return list(map(detect, outputs["bbox_regression"], outputs["cls_logits"].softmax(-1), anchors, shapes))
