"""Products with weights that PyTorch has packed for its own CPU kernels."""

from __future__ import annotations

import functools

import torch

from torchkiln.frontend.decompositions import decomposition
from torchkiln.frontend.torch_internals import outside_tracing

aten = torch.ops.aten

# Element (row, k) of the result is half byte number `starts[row] + k * steps[row]` of `packed`.
torch.library.define("torchkiln::unpack_int4", "(Tensor packed, Tensor starts, Tensor steps) -> Tensor")


@torch.library.register_fake("torchkiln::unpack_int4")
def _unpacked_like(packed: torch.Tensor, starts: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return packed.new_empty(packed.shape[0], 2 * packed.shape[1])


@functools.cache
def _int4_layout(rows: int, columns: int) -> tuple[list[int], list[int]]:
    """PyTorch's layout differs between CPUs, so it is read off what PyTorch makes of two columns of numbered elements.

    Blocks of rows follow one another, and each holds its columns in turn.
    """
    with outside_tracing():
        numbers = torch.arange(2 * rows, dtype=torch.int32).view(rows, 2)
        held = torch.zeros(2 * rows, dtype=torch.int64)
        for shift in range(0, (2 * rows).bit_length(), 4):
            packed = aten._convert_weight_to_int4pack_for_cpu((numbers >> shift) & 15, 1).flatten().long()
            held |= torch.stack([packed & 15, packed >> 4], 1).flatten() << shift
        places = held.argsort().view(rows, 2).tolist()
    steps = [second - first for first, second in places]
    return [first + row // steps[0] * steps[0] * (columns - 2) for row, (first, _) in enumerate(places)], steps


@decomposition(aten._weight_int4pack_mm_for_cpu)
def int4_product(x: torch.Tensor, packed: torch.Tensor, group: int, scales_and_zeros: torch.Tensor) -> torch.Tensor:
    rows, columns = int(packed.shape[0]), 2 * int(packed.shape[1])
    codes = torch.ops.torchkiln.unpack_int4(packed, *map(torch.tensor, _int4_layout(rows, columns)))
    scales, zeros = scales_and_zeros.permute(2, 1, 0).unsqueeze(-1).float()
    weight = (codes.view(rows, -1, group).float() - 8) * scales + zeros
    return aten.linear(x.float(), weight.view(rows, columns))


@decomposition(aten._weight_int8pack_mm)
def int8_product(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return aten.linear(x.float(), weight.float()) * scales
