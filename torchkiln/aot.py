"""Export a PyTorch model, to compile it ahead of time."""

from __future__ import annotations

from torchkiln.api.exported import ExportOutput
from torchkiln.api.exporting import export
from torchkiln.api.generation import export_generator
from torchkiln.api.parameters import externalize_module_parameters, save_module_parameters
from torchkiln.api.training import export_training
from torchkiln.elements import register_pattern
from torchkiln.frontend import FxPrograms, FxProgramsBuilder, register_decomposition

__all__ = [
    "ExportOutput",
    "FxPrograms",
    "FxProgramsBuilder",
    "export",
    "export_generator",
    "export_training",
    "externalize_module_parameters",
    "register_decomposition",
    "register_pattern",
    "save_module_parameters",
]
