"""A graph's key: all that it computes, without names, source lines or the values of its inputs."""

from __future__ import annotations

import hashlib
import logging
import types
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from torchkiln.api import fingerprint
from torchkiln.api.jit.settings import Settings
from torchkiln.api.jit.weights import borrowed
from torchkiln.frontend.dynamo_internals import example
from torchkiln.frontend.torch_internals import HigherOrderOperator, OpOverload, OpOverloadPacket
from torchkiln.frontend.tracing import registry
from torchkiln.runtime_bridge.compiling.cache import Cache
from torchkiln.runtime_bridge.compiling.driver import IREE_VERSION
from torchkiln.runtime_bridge.compiling.targets import resolve_target

_log = logging.getLogger(__name__)

_LITERALS = (bool, int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.layout)
_FIXED_LIBRARIES = ("torch", "torchvision", "torchkiln", "operator", "_operator", "math", "builtins", "einops")
_FIXED_OPS = ("aten::", "prims::", "torchvision::", "quantized_decomposed::", "torchkiln::", "transformers::")


class _NoKey(Exception):
    """The graph calls code that Dynamo has not looked into, and which may be another in the next process."""


def graph_key(module: GraphModule) -> str | None:
    try:
        return hashlib.sha256(repr(list(_lines(module))).encode(errors="replace")).hexdigest()
    except _NoKey as cause:
        _log.debug("a graph is exported in each process, because it uses %s", cause)
        return None


def _lines(module: GraphModule) -> Iterator[Any]:
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}
    symbols: dict[sympy.Symbol, sympy.Symbol] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Node):
            return "node", numbers[value]
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            for symbol in sorted(value.node.expr.free_symbols, key=str):
                symbols.setdefault(symbol, sympy.Symbol(f"s{len(symbols)}", **symbol.assumptions0))
            return type(value).__name__, str(value.node.expr.xreplace(symbols))
        if isinstance(value, torch.Tensor):
            return value.dtype, describe(list(value.shape))
        if isinstance(value, tuple | list):
            return isinstance(value, tuple), list(map(describe, value))
        if isinstance(value, dict):
            return {key: describe(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*map(describe, (value.start, value.stop, value.step)))
        return repr(value) if isinstance(value, (*_LITERALS, torch.memory_format)) else _name_of(value)

    for node in module.graph.nodes:
        if node.op == "placeholder":
            yield describe(example(node))
        elif node.op in ("get_attr", "call_module"):
            owner, _, name = node.target.rpartition(".")
            held = getattr(module.get_submodule(owner), name)
            if type(held) is torch.Tensor:
                yield describe(held), held.stride(), hashlib.sha256(borrowed(held).tobytes()).digest()
            elif isinstance(held, GraphModule):
                yield list(_lines(held)), describe((node.args, node.kwargs))
            else:
                raise _NoKey(repr(held))
        else:
            yield node.op, describe((node.target, node.args, node.kwargs))


def _name_of(function: Any) -> str:
    if isinstance(function, HigherOrderOperator) or function in (torch.Size, torch.Tensor, int, float, bool):
        return str(function)
    if isinstance(function, OpOverload | OpOverloadPacket):
        if str(function).replace(".", "::", 1).startswith(_FIXED_OPS):
            return str(function)
    elif isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType):
        home = getattr(function, "__objclass__", function).__module__ or "torch"
        if home.partition(".")[0] in _FIXED_LIBRARIES:
            return f"{home}.{function.__qualname__}"
    elif isinstance(function, types.FunctionType):
        home = function.__globals__.get("__name__", "")  # A wrapper takes on the `__module__` of what it wraps.
        if home.partition(".")[0] in _FIXED_LIBRARIES and (function.__closure__ is None or _is_public(function)):
            return f"{home}:{function.__module__}.{function.__qualname__}.{function.__name__}"
    raise _NoKey(repr(function))


def _is_public(function: types.FunctionType) -> bool:
    """A closure is known by its name only if that is how PyTorch offers it."""
    return any(getattr(home, function.__name__, None) is function for home in (torch, torch.nn.functional))


def uses_disk(settings: Settings) -> bool:
    """What the user has taught the compiler is in no key."""
    options = settings.options
    if not options.get("cache", True) or options.get("keep_ir") is not None or Cache().capacity <= 0:
        return False
    taught = (name.replace(".", "::", 1) for name in (*fingerprint.users_ops, *registry.users_decompositions))
    return not any(name.startswith(_FIXED_OPS) for name in taught)


def disk_key(settings: Settings, *parts: object, tensors: dict[str, torch.Tensor] | None = None) -> str:
    """The name of an artifact that `parts` and the values of `tensors` decide, with this compiler on this machine."""
    surroundings = torch.__version__, IREE_VERSION, resolve_target("host"), sorted(settings.options.items())
    arrays = {name: borrowed(tensor) for name, tensor in (tensors or {}).items()}
    return fingerprint.cache_key(repr(parts).encode(errors="replace"), arrays, surroundings)
