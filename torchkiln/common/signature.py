"""What a compiled program takes, returns and keeps, as plain data that every stage can read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# A fixed size, or an expression over size symbols (see size_expressions).
Size = int | str

# No tensor may be larger. Sizes are int64, and allocations are rounded up to a power of two.
MAX_TENSOR_BYTES = 2**62

# The nesting of arguments or results, as JSON. Each node has a "kind":
#   tensor, scalar      {"index": i}: flat input or output i; a Python scalar travels as a 0-d tensor
#   constant            {"value": v}: None, or a value that was fixed at export. What JSON cannot hold is given as
#                       its str(), and if it can be imported, also as "reference": "module:qualname". An object
#                       also has "contents", a digest of its settings
#   tuple, list         {"items": [...]}
#   dict                {"keys": [...], "items": [...]}, and "ordered": true if an argument's keys must keep that order
#   object              {"type": "module:qualname", "keys": [...], "items": [...]}: a named tuple or the like.
#                       With "attributes": true, the keys are attributes to set on a bare instance
Tree = dict[str, Any]


@dataclass(frozen=True)
class TensorSpec:
    name: str  # as the user would write it, such as "batch['mask']"
    dtype: str  # PyTorch's name without the prefix, such as "uint8"
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class LayoutGuard:
    """The model's answer depends on how an argument lies in memory, so it must lie as the example did."""

    input: int
    strides: tuple[Size, ...]  # in elements; that of an axis of size 1, and any of an empty tensor, is free
    offset: int | None  # torch's storage_offset, which is 0 for a NumPy array; None if it does not matter
    cause: str  # such as "as_strided at model.py:12"


@dataclass(frozen=True)
class Method:
    """One entry point. Its function takes `inputs`, and returns `outputs` and then the mutated inputs' new values."""

    name: str
    arguments: dict[str, Tree]  # by Python parameter name, in the order in which they bind by position
    positional: int  # how many of the arguments may be given by position
    inputs: tuple[TensorSpec, ...]
    result: Tree
    outputs: tuple[TensorSpec, ...]
    mutated_inputs: tuple[int, ...] = ()
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # inclusive, by size symbol
    guards: tuple[str, ...] = ()  # size expressions that must hold
    layouts: tuple[LayoutGuard, ...] = ()
    parts: tuple[str, ...] = ()  # if it has no function of its own: the methods that it runs in turn
    ignored: tuple[str, ...] = ()  # keyword arguments that the model never reads, and that a call may give
    ordered_keywords: tuple[str, ...] = ()  # the model's answer depends on the order in which these are given
    # What the model does to containers among its arguments. Each has the container's "path" (an argument's name, then
    # keys), "keys" and the trees of their new "items", and the keys that it has "added" and "removed". A sequence lists
    # all its keys. An item that was among the arguments is {"kind": "argument", "path": [...]}.
    changes: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class StateEntry:
    """A tensor that lives in the loaded module. Its position in `Signature.state` is its slot."""

    spec: TensorSpec  # named as in the model's state_dict
    # "parameter", "buffer", "transient" (a non-persistent buffer), "optimizer", "hyperparameter" or "generator"
    role: str
    aliases: tuple[str, ...] = ()  # further names of a tied tensor


# `state$read.K` and `state$write.K` serve this many slots. IREE compiles many functions, and long ones, slowly.
SLOTS_PER_ACCESSOR = 32


def state_key(slot: int) -> str:
    """What a slot of state is called in MLIR, and among an export's tensors."""
    return f"state{slot}"


@dataclass(frozen=True)
class Signature:
    methods: tuple[Method, ...]
    state: tuple[StateEntry, ...] = ()


@dataclass(frozen=True)
class KernelRecord:
    """One dispatch of a tuned method, for the profiler."""

    name: str  # the executable's entry point; equal kernels share one
    kind: str  # such as "conv 3x3 winograd"
    dtype: str  # what it multiplies in
    module_path: str
    source: str  # "file:line"
    flops: Size
    bytes_moved: Size
    pieces: Size = 1  # that workers can share
