"""Reads a model that was saved as a graph: a .pt2 file, or torch-dialect MLIR."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import torch

from torchkiln.errors import ExportError
from torchkiln.frontend.capture.mlir_reader import read_torch_mlir
from torchkiln.runtime_bridge.files.kinds import Kind, refuse_other_kinds


def read_program(path: Path) -> Any:
    refuse_other_kinds(path, Kind.EXPORTED_PROGRAM)
    return read_torch_mlir(path) if path.suffix.lower() in (".mlir", ".mlirbc") else _read_pt2(path)


def _read_pt2(model: Path) -> Any:
    # A file may use ops and result classes that these register.
    for library in ("", "torchvision", "torchao.quantization.pt2e", "transformers.modeling_outputs"):
        try:
            if library:
                __import__(library)
            with open(model, "rb") as file:
                return torch.export.load(file)
        except ImportError:
            continue
        except Exception as error:  # torch's loader has no error class of its own
            cause = str(error).strip().partition("\n")[0][:200]
            if not zipfile.is_zipfile(model):
                cause = "it is not a whole .pt2 archive"
                break
    raise ExportError(f"cannot read {str(model)!r}, which should come from torch.export.save: {cause}")
