"""Writes a stage's MLIR to a file, under a comment that says how stock tools compile and run it."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from typing import BinaryIO

from iree.compiler import ir

from torchkiln.api.stages import Stages
from torchkiln.common.files import StrPath, replacing
from torchkiln.common.signature import Method, Signature
from torchkiln.common.training import ACCUMULATE
from torchkiln.lowering.emit.chaining import add_chain
from torchkiln.runtime_bridge.compiling import flags, targets
from torchkiln.runtime_bridge.metadata import ExternalWeight, Target
from torchkiln.runtime_bridge.shapes import example_shapes
from torchkiln.runtime_bridge.tensors import tool_type


def _saved_methods(signature: Signature) -> list[Method]:
    """A trainer's sums of gradients are kept by our runtime, so other callers cannot accumulate."""
    return [each for each in signature.methods if not each.parts or each.name != ACCUMULATE]


def add_chains(module: ir.Module, signature: Signature) -> None:
    """Gives each method that is made of parts a function that calls them in turn."""
    for method in _saved_methods(signature):
        if method.parts:
            add_chain(module, signature, method)


@dataclass(frozen=True)
class MlirSaver:
    stages: Stages
    signature: Signature
    external: tuple[ExternalWeight, ...]

    def save(
        self, file_path: StrPath | BinaryIO, stage: str, target: Target, precision: str, is_target_given: bool
    ) -> None:
        def write(file: BinaryIO, name: str) -> None:
            if stage == "graph":
                file.write(self.stages.graph(target, precision).encode(errors="replace"))
                return
            if stage == "torch":
                operation = self.stages.for_stock_tools()
            else:
                module = self.stages.emit(stage, target, precision).module
                add_chains(module, self.signature)
                operation = module.operation
            if name.endswith(".mlirbc"):
                operation.write_bytecode(file)
                return
            portable_host = stage != "tuned" and not is_target_given
            file.write(self._commands(name, stage, None if portable_host else target).encode(errors="replace"))
            operation.print(file=file, binary=True, enable_debug_info=True)

        if isinstance(file_path, str | os.PathLike):
            with replacing(file_path) as scratch, open(scratch, "wb") as file:
                write(file, os.path.basename(file_path))
        else:
            write(file_path, "-")

    def _commands(self, name: str, stage: str, target: Target | None) -> str:
        """The comment at the top of saved MLIR."""
        name = name if name.isprintable() else "model.mlir"
        cpu = targets.target_flags(target) if target else [*targets.DEVICE_FLAGS, "--iree-llvmcpu-target-cpu=host"]
        required = flags.REQUIRED_FLAGS if stage == "tuned" else flags.STOCK_FLAGS
        commands = [["iree-compile", name, "-o", "model.vmfb", *required, *cpu]]
        scopes = sorted({weight.scope for weight in self.external})
        for method in (each for each in _saved_methods(self.signature) if stage != "torch" or not each.parts):
            types = map(tool_type, example_shapes(method), (spec.dtype for spec in method.inputs))
            inputs = [f"--input={type_}=0" for type_ in types]
            inputs += [f"--parameters={scope}{'=' if scope else ''}weights.irpa" for scope in scopes]
            commands.append(["iree-run-module", "--module=model.vmfb", f"--function={method.name}", *inputs])
        return "".join(f"// {line}\n" for command in commands for line in shlex.join(command).splitlines())
