"""`ExportOutput.save_library`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from iree.compiler import ir

from torchkiln.common.files import StrPath
from torchkiln.errors import ArgumentError
from torchkiln.lowering import TakeKernels
from torchkiln.runtime_bridge.compiling.targets import resolve_targets
from torchkiln.runtime_bridge.library.folder import library_name, write_library
from torchkiln.runtime_bridge.metadata import Metadata, Target


def save_library(
    folder: StrPath,
    name: str | None,
    lower: Callable[[Target, TakeKernels | None, bool], tuple[ir.Module, Metadata]],
    target: str | Sequence[str],
    extra_flags: Sequence[str],
    external: Mapping[str, np.ndarray],
) -> None:
    """`lower` takes a target, and whether other targets share its weights."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentError(f"a library is saved to the path of a folder, not to {folder!r}")
    name, targets = library_name(Path(folder), name), resolve_targets(target)
    write_library(
        Path(folder), name, lambda each, take: lower(each, take, len(targets) > 1), targets, extra_flags, external
    )
