"""Takes an imported model through the lowering, to the stage that is asked for."""

from __future__ import annotations

from pathlib import Path

from iree.compiler import ir

from torchkiln import lowering
from torchkiln.api import fingerprint
from torchkiln.common.cpus import Cpu
from torchkiln.common.signature import KernelRecord
from torchkiln.frontend import Imported
from torchkiln.runtime_bridge.metadata import ExternalWeight, Target

Emitted = tuple[ir.Module, dict[str, list[KernelRecord]]]
_FILES = {"torch": "1-torch.mlir", "linalg": "2-linalg.mlir", "tuned": "3-tuned.mlir"}


def _cpu(target: Target, precision: str) -> Cpu | None:
    return lowering.cpu_of(target.architecture, frozenset(target.features), precision)


class Stages:
    def __init__(self, imported: Imported, external: tuple[ExternalWeight, ...]) -> None:
        self._imported = imported
        self._external = external
        self._program = self._convert()
        self._converted_graph: bytes | None = None

    def expect_edits(self) -> None:
        """From now on, the torch dialect is converted again if it has changed."""
        self._converted_graph = self._converted_graph or fingerprint.graph_digest(self._imported.module)

    def _convert(self) -> lowering.Program:
        outside = {w.slot: lowering.Parameter(w.scope, w.keys[0], w.read_only) for w in self._external}
        return lowering.convert(self._imported.module, self._imported.tensors, self._imported.signature, outside)

    def _current_program(self) -> lowering.Program:
        self._imported.check_unchanged()
        if (
            self._converted_graph
            and (graph := fingerprint.graph_digest(self._imported.module)) != self._converted_graph
        ):
            self._program, self._converted_graph = self._convert(), graph
        return self._program

    def emit(
        self, stage: str, target: Target | None = None, precision: str = "f32", share_weights: bool = False
    ) -> Emitted:
        imported = self._imported
        if stage == "torch":
            imported.check_unchanged()
            return imported.module, {}
        cpu = None if stage == "linalg" or target is None else _cpu(target, precision)
        lowered = lowering.emit(self._current_program(), cpu, share_weights=share_weights)
        module, kernels = lowered.module, lowered.kernels
        name = ir.StringAttr(imported.module.operation.attributes["sym_name"]).value
        module.operation.attributes["sym_name"] = ir.StringAttr.get(name, module.context)
        return module, kernels

    def _graphs(self, cpu: Cpu | None) -> dict[str, str]:
        """The lazy graph after each pass. Some passes change it for good, so it is made anew."""
        texts: dict[str, str] = {}
        lowering.plan(self._convert(), cpu, texts.__setitem__)
        return texts

    def graph(self, target: Target, precision: str) -> str:
        """The lazy graph after the last pass."""
        self._imported.check_unchanged()
        return [*self._graphs(_cpu(target, precision)).values()][-1]

    def for_compiler(
        self, target: Target, precision: str, tuned: bool, keep_ir: Path | None, share_weights: bool = False
    ) -> Emitted:
        """The module that IREE compiles. Every stage on the way is written to the folder `keep_ir`.

        With `share_weights`, the large constants are the same for every target.
        """

        def keep(stage: str, module: ir.Module) -> None:
            if keep_ir is not None:
                keep_ir.mkdir(parents=True, exist_ok=True)
                text = module.operation.get_asm(
                    binary=True, enable_debug_info=True, large_elements_limit=64, large_resource_limit=0
                )
                (keep_ir / _FILES[stage]).write_bytes(text)

        keep("torch", self._imported.module)
        if keep_ir is not None:
            for number, (name, text) in enumerate(self._graphs(_cpu(target, precision) if tuned else None).items()):
                (keep_ir / f"2-graph-{number:02}-{name}.txt").write_text(text, "utf-8")
            if tuned:
                keep("linalg", self.emit("linalg")[0])
        stage = "tuned" if tuned else "linalg"
        module, kernels = self.emit(stage, target, precision, share_weights)
        keep(stage, module)
        return module, kernels
