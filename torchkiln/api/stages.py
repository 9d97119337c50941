"""Takes an imported model through the lowering, to the stage that is asked for."""

from __future__ import annotations

from pathlib import Path

from iree.compiler import ir

from torchkiln import lowering
from torchkiln.api import fingerprint
from torchkiln.common.signature import KernelRecord
from torchkiln.frontend import Imported
from torchkiln.lowering.external import externalize
from torchkiln.runtime_bridge.metadata import ExternalWeight, Target

Emitted = tuple[ir.Module, dict[str, list[KernelRecord]]]
_FILES = {"torch": "1-torch.mlir", "linalg": "2-linalg.mlir", "tuned": "3-tuned.mlir"}


class Stages:
    def __init__(self, imported: Imported, external: tuple[ExternalWeight, ...]) -> None:
        self._imported = imported
        self._external = external
        self._program = lowering.convert(imported.module, imported.tensors)
        self._converted_graph: bytes | None = None

    def expect_edits(self) -> None:
        """From now on, the torch dialect is converted again if it has changed."""
        self._converted_graph = self._converted_graph or fingerprint.graph_digest(self._imported.module)

    def emit(self, stage: str, target: Target | None = None, precision: str = "f32") -> Emitted:
        imported = self._imported
        imported.check_unchanged()
        if stage == "torch":
            return imported.module, {}
        if self._converted_graph and (graph := fingerprint.graph_digest(imported.module)) != self._converted_graph:
            self._program, self._converted_graph = lowering.convert(imported.module, imported.tensors), graph
        if stage == "linalg" or target is None:
            module, kernels = lowering.emit_portable(self._program), {}
        else:
            lowered = lowering.emit(self._program, target.architecture, frozenset(target.features), precision)
            module, kernels = lowered.module, lowered.kernels
        name = ir.StringAttr(imported.module.operation.attributes["sym_name"]).value
        module.operation.attributes["sym_name"] = ir.StringAttr.get(name, module.context)
        if self._external:
            externalize(module, {w.slot: (w.scope, w.keys[0], w.read_only) for w in self._external})
        return module, kernels

    def graph(self, target: Target, precision: str) -> str:
        """The lazy graph after the last pass."""
        raise NotImplementedError

    def for_compiler(self, target: Target, precision: str, tuned: bool, keep_ir: Path | None) -> Emitted:
        """The module that IREE compiles. Every stage on the way is written to the folder `keep_ir`."""

        def keep(stage: str, module: ir.Module) -> None:
            if keep_ir is not None:
                keep_ir.mkdir(parents=True, exist_ok=True)
                text = module.operation.get_asm(
                    binary=True, enable_debug_info=True, large_elements_limit=64, large_resource_limit=0
                )
                (keep_ir / _FILES[stage]).write_bytes(text)

        keep("torch", self._imported.module)
        if keep_ir is not None and tuned:
            keep("linalg", self.emit("linalg")[0])
        stage = "tuned" if tuned else "linalg"
        module, kernels = self.emit(stage, target, precision)
        keep(stage, module)
        return module, kernels
