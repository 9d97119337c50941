"""The ops of quantization-aware training, which follow a tensor's range and round it as int8 later will."""

from __future__ import annotations

import torch
from torch import Tensor

from torchkiln.frontend.decompositions import decomposition

aten = torch.ops.aten

_SMALLEST_SCALE = 6.1e-5  # about the smallest normal float16
_SCALE_OF_NOTHING = 0.1  # for a range that is a single point


def _on_grid(
    x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor | int, least: int, most: int
) -> tuple[Tensor, Tensor]:
    """The value of each code once it is in range, which eager takes a NaN to be at its low end; and where it was."""
    kept = torch.where(codes >= least, codes, least).clamp(max=most)
    return ((kept - zero) * scale).to(x.dtype), (codes >= least) & (codes <= most)


def _steps(x: Tensor, scale: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)) * (1 / scale)


@decomposition(aten.fake_quantize_per_tensor_affine_cachemask.default)
def round_to_grid(x: Tensor, scale: float, zero: int, least: int, most: int) -> tuple[Tensor, Tensor]:
    if not least <= zero <= most:
        raise NotImplementedError("its zero point must lie between quant_min and quant_max")
    step = torch.scalar_tensor(scale, dtype=torch.float32)
    return _on_grid(x, _steps(x, step).round() + zero, step, zero, least, most)


@decomposition(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def round_to_given_grid(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, least: int, most: int
) -> tuple[Tensor, Tensor]:
    scale, zero, is_on = scale.reshape(()).float(), zero.reshape(()).int(), enabled.reshape(()) != 0
    rounded, passes = _on_grid(x, _steps(x, scale).round() + zero, scale, zero, least, most)
    return torch.where(is_on, rounded, x), passes | ~is_on


@decomposition(aten.fake_quantize_per_channel_affine_cachemask.default)
def round_by_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, least: int, most: int) -> tuple[Tensor, Tensor]:
    shape = [-1 if each == axis % x.dim() else 1 for each in range(x.dim())]
    scale, zero = scale.float().reshape(shape), zero.reshape(shape)
    if zero.is_floating_point():
        return _on_grid(x, (_steps(x, scale) + zero).round(), scale, zero, least, most)
    message = "a zero point must lie between quant_min and quant_max"
    zero = torch.ops.torchkiln.checked(zero, ((zero >= least) & (zero <= most)).all(), message)
    return _on_grid(x, _steps(x, scale).round() + zero, scale, zero, least, most)


@decomposition(aten._fused_moving_avg_obs_fq_helper_functional)
def observe_and_round(
    x: Tensor,
    observes: Tensor,
    rounds: Tensor,
    low: Tensor,
    high: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    least: int,
    most: int,
    axis: int,
    per_channel: bool = False,
    symmetric: bool = False,
) -> tuple[Tensor, ...]:
    """Returns the result, where its gradient passes, and the new values of the four statistics."""
    rows = x.movedim(axis, 0).reshape(x.shape[axis], -1) if per_channel else x.reshape(1, -1)
    if low.numel() != len(rows):
        raise NotImplementedError("its statistics get their shape in the first call; call the model once before export")
    observes, rounds = (flag.reshape(()) != 0 for flag in (observes, rounds))

    def moved(old: Tensor, seen: Tensor) -> Tensor:
        seen = seen.reshape(old.shape).to(old.dtype)
        return torch.where(observes, torch.where(old.isinf(), seen, old + rate * (seen - old)), old)

    low, high = moved(low, rows.amin(1)), moved(high, rows.amax(1))
    chosen = _grid(low, high, least, most, symmetric)
    scale, zero = (torch.where(rounds, new.reshape(x.shape).to(x.dtype), x) for new, x in zip(chosen, (scale, zero)))
    shape = [-1 if per_channel and each == axis % x.dim() else 1 for each in range(x.dim())]
    step, offset = scale.reshape(shape), zero.reshape(shape)
    codes = (x * (1 / step)).round() + offset
    rounded = ((codes.clamp(least, most) - offset) * step).to(x.dtype)
    return torch.where(rounds, rounded, x), ((codes >= least) & (codes <= most)) | ~rounds, low, high, scale, zero


def _grid(low: Tensor, high: Tensor, least: int, most: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point, with eager's mix of single and double precision."""
    steps = most - least
    is_centred = (low < 0) & (high > 0) & symmetric
    below, above = steps // 2 + 1, steps // 2
    unit = torch.maximum(-low / below, high / above).double()
    low = torch.where(is_centred, (-below * unit).float(), low).clamp(max=0)
    high = torch.where(is_centred, (above * unit).float(), high).clamp(min=0)
    exact = ((high.double() - low) / steps).float()
    exact = torch.where((1 / exact).isinf(), _SCALE_OF_NOTHING, exact)
    # A range that is widened to the smallest scale keeps its zero point.
    lowest, highest = low.double() / exact, high.double() / exact
    zero = torch.where(abs(least) + lowest < abs(most) - highest, least - lowest, most - highest)
    zero = torch.where(is_centred, (least + most) / 2, zero)
    return exact.clamp(min=_SMALLEST_SCALE), zero.clamp(least, most).round()
