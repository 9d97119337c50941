"""Checks a call's shapes against the sizes, ranges and relations of the export."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.common.arrays import is_torch, numpy_dtype
from torchkiln.common.signature import MAX_TENSOR_BYTES, KernelRecord, Method, Size, TensorSpec
from torchkiln.common.size_expressions import evaluate, linear_form, symbols_in
from torchkiln.common.size_wording import in_users_terms
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.tensors import describe_spec


def _mismatch(spec: TensorSpec, shape: Sequence[int], cause: str = "") -> ArgumentError:
    return ArgumentError(f"{spec.name}: expected {describe_spec(spec)}, got {spec.dtype}{list(shape)}{cause}")


def bind_sizes(method: Method, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The value of each size symbol. Raises ArgumentError if the shapes do not fit."""
    symbols: dict[str, int] = {}
    origins: dict[str, str] = {}

    def explain(size: Size) -> str:
        def one(name: str) -> str:
            shown = in_users_terms(name, method)
            return f"{shown} = {symbols[name]}" + (f" ({origins[name]})" if shown == name else "")

        return ", ".join(map(one, sorted(symbols_in(size))))

    for spec, shape in zip(method.inputs, shapes, strict=True):
        if len(shape) != len(spec.shape):
            raise _mismatch(spec, shape)
        for dimension, (size, actual) in enumerate(zip(spec.shape, shape)):
            if (form := linear_form(size)) is None or form[0] in symbols:
                continue
            name, step, offset = form
            symbols[name], remainder = divmod(actual - offset, step)
            origins[name] = f"dimension {dimension} of {spec.name}"
            if remainder:
                raise _mismatch(spec, shape, f": dimension {dimension} must have the form {size}")
            low, high = method.ranges.get(name, (0, None))
            if symbols[name] < low or (high is not None and symbols[name] > high):
                allowed = f"at least {low * step + offset}"
                if high is not None:
                    allowed = f"between {low * step + offset} and {high * step + offset}"
                raise _mismatch(spec, shape, f": dimension {dimension} must be {allowed}")
    for spec, shape in zip(method.inputs, shapes):
        for dimension, (size, actual) in enumerate(zip(spec.shape, shape)):
            if evaluate(size, symbols) != actual:
                cause = f": dimension {dimension} must be {in_users_terms(size, method)}, where {explain(size)}"
                raise _mismatch(spec, shape, "" if isinstance(size, int) else cause)
    for guard in method.guards:
        if symbols_in(guard) <= symbols.keys() and not _holds(guard, symbols):
            raise ArgumentError(f"the export holds only if {in_users_terms(guard, method)}, but {explain(guard)}")
    return symbols


def _holds(guard: str, symbols: dict[str, int]) -> bool:
    try:
        return bool(evaluate(guard, symbols))
    except ZeroDivisionError:
        return False


def check_limit(method: Method, kernels: Sequence[KernelRecord], sizes: Mapping[str, int]) -> None:
    """Refuses sizes that would overflow inside the program. Those that depend on data are the program's to check."""

    def is_too_large(itemsize: int, shape: Sequence[Size]) -> bool:
        is_known = all(symbols_in(size) <= sizes.keys() for size in shape)
        return is_known and itemsize * math.prod(max(evaluate(size, sizes), 1) for size in shape) > MAX_TENSOR_BYTES

    tensors: dict[tuple[int, tuple[Size, ...]], str] = {
        (1, (kernel.bytes_moved,)): f"the kernel at {kernel.source}" for kernel in kernels
    }
    tensors |= {(numpy_dtype(spec.dtype).itemsize, spec.shape): spec.name for spec in method.outputs}
    for tensor, name in tensors.items() if sizes else ():
        if is_too_large(*tensor):
            given = ", ".join(f"{in_users_terms(symbol, method)} = {size}" for symbol, size in sizes.items())
            raise ArgumentError(f"with {given}, {name} would pass the limit of 2**62 bytes for a tensor")


def check_layouts(method: Method, flat: Sequence[Any], sizes: Mapping[str, int]) -> None:
    for guard in method.layouts:
        value = flat[guard.input]
        if is_torch(value):
            strides, offset = list(value.stride()), value.storage_offset()
        else:
            value = np.asarray(value)
            strides, offset = [stride // value.itemsize for stride in value.strides], 0
        wanted = [evaluate(stride, sizes) for stride in guard.strides]
        differs = any(size > 1 and a != b for size, a, b in zip(value.shape, strides, wanted, strict=True))
        if 0 not in value.shape and (differs or guard.offset not in (None, offset)):
            at = "" if guard.offset is None else f" at offset {guard.offset}"
            raise ArgumentError(
                f"{method.inputs[guard.input].name}: the model's result depends on this argument's layout in memory "
                f"({guard.cause}); expected strides {wanted}{at}, as in the example, got {strides} at offset {offset}"
            )


def example_shapes(method: Method, chosen: Mapping[str, int] | None = None) -> list[tuple[int, ...]]:
    """The inputs' shapes with `chosen` sizes, and for other symbols the first size found that the export allows."""
    names = sorted(set().union(*(symbols_in(size) for spec in method.inputs for size in spec.shape)))
    if unknown := sorted(set(chosen or ()) - set(names)):
        raise ArgumentError(f"{method.name} has no size {unknown[0]!r}; its sizes: {', '.join(names) or 'none'}")
    candidates = []
    for preferred in (8, 64, 224, 2):
        sizes = {}
        for name in names:
            low, high = method.ranges.get(name, (0, None))
            sizes[name] = max(low, preferred if high is None else min(high, preferred))
        sizes.update(chosen or {})
        candidates.append([tuple(evaluate(size, sizes) for size in spec.shape) for spec in method.inputs])
        with contextlib.suppress(ArgumentError):
            bind_sizes(method, candidates[-1])
            return candidates[-1]
    return candidates[0]
