"""An exported model: show it, save it at any stage, compile it."""

from __future__ import annotations

import os
import shlex
from typing import Any

from iree.compiler import ir

from torchkiln import lowering
from torchkiln.errors import ArgumentError
from torchkiln.files import StrPath, replacing
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling import driver, targets
from torchkiln.runtime_bridge.metadata import Metadata


class ExportOutput:
    def __init__(self, imported: Any) -> None:
        self._imported = imported
        self._program = lowering.convert(imported.module, imported.tensors)

    @property
    def mlir_module(self) -> ir.Operation:
        return self._imported.module.operation

    def print_readable(self, large_elements_limit: int = 50) -> None:
        print(
            self.mlir_module.get_asm(
                large_elements_limit=large_elements_limit, large_resource_limit=large_elements_limit
            )
        )

    def save_mlir(self, file_path: StrPath, stage: str = "linalg", target: str = "host") -> None:
        resolved = targets.resolve_target(target)
        if stage == "torch":
            module = self._imported.module
        elif stage == "linalg":
            module = lowering.emit_portable(self._program)
        elif stage == "tuned":
            module = lowering.emit(self._program, resolved.architecture, frozenset(resolved.features)).module
        else:
            raise ArgumentError(f'stage must be "torch", "linalg" or "tuned", not {stage!r}')
        with replacing(file_path) as scratch, open(scratch, "wb") as file:
            if os.fspath(file_path).endswith(".mlirbc"):
                module.operation.write_bytecode(file)
            else:
                flags = [*driver.REQUIRED_FLAGS, *targets.DEVICE_FLAGS, "--iree-llvmcpu-target-cpu=host"]
                file.write(f"// iree-compile model.mlir -o model.vmfb {shlex.join(flags)}\n".encode())
                module.operation.print(file=file, binary=True)

    def compile(
        self, save_to: StrPath | None = None, *, target: str = "host", precision: str = "f32", tuned: bool = True
    ) -> Artifact:
        resolved = targets.resolve_target(target)
        if tuned:
            lowered = lowering.emit(self._program, resolved.architecture, frozenset(resolved.features), precision)
            module, kernels = lowered.module, lowered.kernels
        else:
            module, kernels = lowering.emit_portable(self._program), {}
        metadata = Metadata(
            self._imported.signature, resolved, driver.IREE_VERSION, precision=precision, kernels=kernels
        )
        artifact = driver.compile_module(module, metadata)
        if save_to is not None:
            artifact.save(save_to)
        return artifact
