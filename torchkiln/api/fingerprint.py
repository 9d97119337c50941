"""The disk cache's key: a hash of everything that decides an artifact's bytes."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from iree.compiler import ir

from torchkiln.common.threads import Helpers
from torchkiln.lowering.registry import find_pattern, supported_ops
from torchkiln.runtime_bridge.tensors import as_bytes

users_ops: set[str] = set()  # the packets that `register_pattern` has been given, such as "mylib.softsign"


def graph_digest(module: ir.Module) -> bytes:
    """Covers source locations, which errors and profiles quote, but not the weights."""
    return hashlib.sha256(
        module.operation.get_asm(binary=True, enable_debug_info=True, large_resource_limit=0)
    ).digest()


@functools.cache
def _package_digest() -> bytes:
    """An install from a checkout or a git URL changes without its version changing."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).digest()


def uses_foreign_patterns(module: ir.Module | None = None) -> bool:
    """Whether a user's pattern, which cannot be hashed, lowers an op of this graph; with none given, any op."""
    packets = set(users_ops)
    for name in supported_ops():
        packet = ".".join(name.split(".")[:2])
        pattern = find_pattern(packet, name.rpartition(".")[2])
        if not getattr(getattr(pattern, "func", pattern), "__module__", "").startswith("torchkiln."):
            packets.add(packet)
    if module is None or not packets:
        return bool(packets)
    text = module.operation.get_asm(binary=True, large_resource_limit=0)
    return any(re.search(rb"torch\.%b\b" % re.escape(packet.encode()), text) for packet in packets)


def cache_key(graph: bytes, tensors: Mapping[str, np.ndarray], options: object) -> str:
    whole = hashlib.sha256(_package_digest() + graph + repr((options, list(tensors))).encode(errors="replace"))
    with Helpers("hash the weights for the cache", None) as pool:
        whole.update(b"".join(pool.map(lambda array: hashlib.sha256(as_bytes(array).data).digest(), tensors.values())))
    return whole.hexdigest()[:40]
