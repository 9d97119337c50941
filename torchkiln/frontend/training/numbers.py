"""Lets an optimizer's Python arithmetic be traced: learning rates, step counts and what `item()` returns."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchkiln.frontend import torch_internals, torch_patches
from torchkiln.frontend.tracing.graph import leaves, map_leaves

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MATH = ("sqrt", "pow", "exp", "log", "cos")
_SCALED = ("add", "sub", "addcmul", "addcdiv")  # their keyword scales the second operand, and cannot be a tensor


class Number:
    """A Python number that is known only at run time, in double precision.

    It is no float, so that code which would read it out fails, where it would otherwise compile in a stale value.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented  # Having this makes PyTorch accept it as any argument. RunTimeNumbers does the work.

    def apply(self, function: Callable[..., Tensor], other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        return Number(function(self.tensor, _tensor_of(other)).double())

    def __neg__(self) -> Number:
        return Number(-self.tensor)

    def __abs__(self) -> Number:
        return Number(self.tensor.abs())

    def __bool__(self) -> bool:
        return torch.is_nonzero(self.tensor)

    def __float__(self) -> float:
        raise NotImplementedError("it needs a number that changes from step to step as a plain float")


class PositiveSetting(Number):
    """A setting such as a momentum, which optimizers test against zero to see whether it is in use at all."""

    def __init__(self, tensor: Tensor, on_test: Callable[[], None]) -> None:
        super().__init__(tensor)
        self._on_test = on_test

    def apply(self, function: Callable[..., Any], other: Any) -> Any:
        if function.__name__ in _COMPARISONS and isinstance(other, int | float) and other == 0:
            self._on_test()
            return function(1, 0)
        return super().apply(function, other)

    def __bool__(self) -> bool:
        return self.apply(operator.ne, 0)


def _define(name: str) -> None:
    function = getattr(operator, name)
    setattr(Number, f"__{name}__", lambda self, other: self.apply(function, other))
    if name in _ARITHMETIC:
        setattr(Number, f"__r{name}__", lambda self, other: self.apply(lambda a, b: function(b, a), other))


for _name in (*_ARITHMETIC, *_COMPARISONS):
    _define(_name)


def _tensor_of(value: Any) -> Any:
    return value.tensor if isinstance(value, Number) else value


def _math_function(name: str, original: Callable[..., float]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        is_traced = any(isinstance(each, Number) for each in args)
        return Number(getattr(torch, name)(*map(_tensor_of, args))) if is_traced else original(*args)

    return function


def math_on_numbers() -> Any:
    return torch_patches.math_functions_replaced(_MATH, _math_function)


class RunTimeNumbers(TorchFunctionMode):
    """Restates calls that take a Number as calls on tensors. `decide` answers each test of a tensor's value."""

    def __init__(self, decide: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._decide = decide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.item:
            return Number(args[0].reshape(()).double())
        if func in (Tensor.__bool__, torch.is_nonzero):
            return self._decide(args[0].reshape(()).bool())
        if func == Tensor.data.__get__:
            return args[0].detach()
        if func == Tensor.data.__set__:
            return args[0].copy_(args[1])
        if str(func).startswith("profiler."):
            with torch_internals.outside_tracing():
                return func(*args, **kwargs)
        if any(isinstance(leaf, Number) for leaf in leaves((args, kwargs))):
            return _on_tensors(func, list(args), kwargs)
        return func(*args, **kwargs)


def _on_tensors(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if func in (torch.tensor, torch.as_tensor):
        return args[0].tensor.to(kwargs.get("dtype") or torch.get_default_dtype(), copy=True)
    if func is torch.full_like:
        return torch.zeros_like(args[0], **kwargs).add_(args[1].tensor)
    # Eager rounds a number to the precision in which the op computes.
    first = next(leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor))
    dtype = torch.promote_types(first.dtype, torch.float32).to_real()
    keyword = next((key for key in ("alpha", "value") if isinstance(kwargs.get(key), Number)), None)
    args, kwargs = map_leaves(lambda leaf: leaf.tensor.to(dtype) if isinstance(leaf, Number) else leaf, (args, kwargs))
    if keyword is None or func.__name__.removesuffix("_") not in _SCALED:
        return func(*args, **kwargs)
    result_dtype = torch.result_type(args[0], args[1])
    args[1] = args[1].to(torch.promote_types(args[1].dtype, dtype)) * kwargs.pop(keyword)
    result = func(*args, **kwargs)
    return result if func.__name__.endswith("_") else result.to(result_dtype)
