"""Export a PyTorch model, to compile it ahead of time."""

from __future__ import annotations

import dis
import sys
from typing import NoReturn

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

# What iree-turbine's `aot` has and ours lacks.
_TURBINE_ONLY = frozenset(
    """AbstractBool AbstractF32 AbstractF64 AbstractI32 AbstractI64 AbstractIndex AbstractTensor CompiledModule
    DeviceAffinity DeviceTensorTrait ExternalTensorTrait IREE ParameterArchive ParameterArchiveBuilder
    ParameterArchiveEntry abstractify current_aot_decompositions export_buffers export_global export_global_tree
    export_parameters extend_aot_decompositions jittable""".split()  # noqa: SIM905
)


def __getattr__(name: str) -> NoReturn:
    if name in _TURBINE_ONLY:
        # `from ... import` would replace an AttributeError, and its advice, by a message of its own.
        caller = sys._getframe(1)
        kind = ImportError if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM" else AttributeError
        raise kind(f"iree-turbine's aot.{name} is not in torchkiln; docs/migration.md says what to write instead")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
