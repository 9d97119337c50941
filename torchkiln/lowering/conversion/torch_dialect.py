"""Reading the torch dialect: types, attributes, locations and constants."""

from __future__ import annotations

import re
import sys
import types
from typing import Any

import numpy as np
from iree.compiler import ir

from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.tensor import Origin
from torchkiln.lowering.registry import Refused

# MLIR's bindings search the disk for this module anew for every op of the dialect, unless they have found it once.
sys.modules.setdefault("iree.compiler.dialects.torch", types.ModuleType("torch"))

_TENSOR_TYPE = re.compile(r"!torch\.vtensor<\[(.*)\],(.+)>")
_RESOURCE = re.compile(r'dense_resource<"?(.*?)"?> :')


def tensor_type(value: ir.Value) -> tuple[list[int | None], DType] | None:
    """A tensor's sizes (None where dynamic) and dtype; None for any other value."""
    text = str(value.type)
    if not text.startswith("!torch.vtensor"):
        return None
    match = _TENSOR_TYPE.fullmatch(text)
    if match is None or match[2] not in dtypes.BY_SPELLING:
        raise Refused(f"tensors of type {text} are not supported")
    return [None if size == "?" else int(size) for size in match[1].split(",") if size], dtypes.BY_SPELLING[match[2]]


def plain(attribute: Any) -> Any:
    """An attribute as Python lists, dicts, strings and numbers."""
    if isinstance(attribute, ir.ArrayAttr):
        return [plain(item) for item in attribute]
    if isinstance(attribute, ir.DictAttr):
        return {item.name: plain(item.attr) for item in attribute}
    return getattr(attribute, "value", attribute)


def attribute_of(operation: Any, name: str, default: Any = None) -> Any:
    return plain(operation.attributes[name]) if name in operation.attributes else default


def op_name(operation: ir.Operation) -> tuple[str, str]:
    """The packet and overload, such as ("aten.add", "Tensor")."""
    name = attribute_of(operation, "name") if operation.name == "torch.operator" else operation.name
    parts = name.removeprefix("torch.").split(".")
    return ".".join(parts[:2]), ".".join(parts[2:]) or "default"


def origin_of(operation: ir.Operation, name: str) -> Origin:
    location, path = operation.location, ""
    if isinstance(location, ir.NameLoc):
        path, location = location.name_str, location.child_loc
    if isinstance(location, ir.FileLineColLoc):
        return Origin(name, path, location.filename, location.start_line)
    return Origin(name, path)


def literal_key(operation: ir.Operation) -> str | None:
    """The name of a literal's resource, if it has one."""
    match = _RESOURCE.match(str(operation.attributes["value"]))
    return match[1] if match else None


def inline_literal(operation: ir.Operation) -> np.ndarray:
    described = tensor_type(operation.results[0])
    assert described is not None
    shape, dtype = [size or 0 for size in described[0]], described[1]
    value: Any = operation.attributes["value"]
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if value.is_splat and not dtype.is_complex:
        return np.full(shape, value.get_splat_value().value).astype(dtype.numpy)
    return np.array(list(value) if dtype is dtypes.bool_ else value).astype(dtype.numpy).reshape(shape)
