"""An ahead-of-time compiler for PyTorch models on CPUs.

Importing this package and calling `load` need neither torch nor IREE's compiler. Exporting is in `torchkiln.aot`.
"""

from __future__ import annotations

import importlib
from typing import Any

from torchkiln.errors import (
    ArgumentError,
    ArtifactError,
    CompileError,
    ExecutionError,
    ExportError,
    IndexOutOfRangeError,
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
    "TorchkilnError",
    "UnsupportedError",
    "__version__",
    "load",
    "repack_weights",
]


def __getattr__(name: str) -> Any:
    """Imports the parts that need torch on first use."""
    if name == "aot":
        return importlib.import_module("torchkiln.aot")
    if name == "quantize":
        return importlib.import_module("torchkiln.quantization").quantize
    raise AttributeError(f"module 'torchkiln' has no attribute {name!r}")
