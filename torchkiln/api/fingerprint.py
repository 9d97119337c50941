"""The disk cache's key: a hash of everything that decides an artifact's bytes."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from iree.compiler import ir

from torchkiln.lowering.registry import find_pattern, supported_ops
from torchkiln.runtime_bridge.tensors import as_bytes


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


def uses_foreign_patterns() -> bool:
    """What a user's pattern does cannot be hashed."""
    patterns = (find_pattern(".".join(name.split(".")[:2]), name.rpartition(".")[2]) for name in supported_ops())
    functions = (getattr(pattern, "func", pattern) for pattern in patterns)
    return any(not getattr(function, "__module__", "").startswith("torchkiln.") for function in functions)


def cache_key(graph: bytes, tensors: Mapping[str, np.ndarray], options: object) -> str:
    whole = hashlib.sha256(_package_digest() + graph + repr((options, list(tensors))).encode(errors="replace"))
    with ThreadPoolExecutor() as pool:
        for digest in pool.map(lambda array: hashlib.sha256(as_bytes(array).data).digest(), tensors.values()):
            whole.update(digest)
    return whole.hexdigest()[:40]
