"""An ahead-of-time compiler for PyTorch models on CPUs.

Importing this package and calling `load` need neither torch nor IREE's compiler. Exporting is in `torchkiln.aot`.
"""

from __future__ import annotations

import importlib
from typing import Any

from torchkiln.common.timing import timings
from torchkiln.errors import (
    ArgumentError,
    ArtifactError,
    CompileError,
    ExecutionError,
    ExportError,
    IndexOutOfRangeError,
    ResourceError,
    TorchkilnError,
    UnsupportedError,
)
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.module import LoadedModule, load
from torchkiln.runtime_bridge.weights import repack_weights
from torchkiln.version import __version__

__all__ = [
    "ArgumentError",
    "Artifact",
    "ArtifactError",
    "CompileError",
    "ExecutionError",
    "ExportError",
    "IndexOutOfRangeError",
    "LoadedModule",
    "ResourceError",
    "TorchkilnError",
    "UnsupportedError",
    "__version__",
    "load",
    "repack_weights",
    "timings",
]


_HOMES = {
    "load_generator": "torchkiln.runtime_bridge.generation",
    "load_pipeline": "torchkiln.runtime_bridge.text.pipeline",
    "optimize": "torchkiln.api.optimize",
    "quantize": "torchkiln.quantization",
}


def __getattr__(name: str) -> Any:
    """Imports on first use the parts that loading and calling do not need."""
    if name == "aot":
        return importlib.import_module("torchkiln.aot")
    if name in _HOMES:
        if name == "quantize":
            importlib.import_module("torchkiln.api")  # which says what to install
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'torchkiln' has no attribute {name!r}")
