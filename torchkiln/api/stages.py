"""Takes an imported model through the lowering, to the stage that is asked for."""

from __future__ import annotations

from pathlib import Path

from iree.compiler import ir

from torchkiln import lowering
from torchkiln.api import fingerprint
from torchkiln.common.cpus import Cpu
from torchkiln.common.mlir_names import resource_name
from torchkiln.common.signature import state_key
from torchkiln.frontend import Imported
from torchkiln.frontend.stock_dialect import module as stock_dialect
from torchkiln.lowering.emit.host import parameter_text
from torchkiln.runtime_bridge.metadata import ExternalWeight, Target

_FILES = {"torch": "1-torch.mlir", "linalg": "2-linalg.mlir", "tuned": "3-tuned.mlir"}


def _cpu(target: Target, precision: str) -> Cpu | None:
    return lowering.cpu_of(target.architecture, frozenset(target.features), precision)


class Stages:
    def __init__(self, imported: Imported, external: tuple[ExternalWeight, ...], lends: bool) -> None:
        self._imported = imported
        self._parameters = {w.slot: lowering.Parameter(w.scope, w.keys[0], w.read_only, lends) for w in external}
        self._unused: lowering.Program | None = self._convert(portable=False)  # made now, so that an export refuses
        self._exported_graph: bytes | None = None

    def expect_edits(self) -> None:
        """Notes the torch dialect as it stands, before a user gets hold of it."""
        self._exported_graph = self._exported_graph or fingerprint.graph_digest(self._imported.module)

    def _is_edited(self) -> bool:
        """Whether the user has changed the torch dialect since the export."""
        before = self._exported_graph
        return before is not None and fingerprint.graph_digest(self._imported.module) != before

    def _convert(self, portable: bool, is_saved: bool = False) -> lowering.Program:
        imported = self._imported
        return lowering.convert(
            imported.module, imported.tensors, imported.signature, self._parameters, portable, is_saved
        )

    def _new_program(self, cpu: Cpu | None, is_saved: bool = False) -> lowering.Program:
        """Passes change a program for good, so each lowering gets one of its own."""
        self._imported.check_unchanged()
        if cpu is None:
            return self._convert(portable=True, is_saved=is_saved)
        program, self._unused = self._unused, None
        return program if program and not self._is_edited() else self._convert(portable=False)

    def emit(
        self,
        stage: str,
        target: Target | None = None,
        precision: str = "f32",
        share_weights: bool = False,
        is_saved: bool = True,
        take_kernels: lowering.TakeKernels | None = None,
    ) -> lowering.Lowered:
        """`is_saved` is False for a module that we compile ourselves."""
        imported = self._imported
        if stage == "torch":
            imported.check_unchanged()
            return lowering.Lowered(imported.module, {}, [])
        cpu = None if stage == "linalg" or target is None else _cpu(target, precision)
        lowered = lowering.emit(self._new_program(cpu, is_saved), cpu, share_weights, take_kernels)
        name = ir.StringAttr(imported.module.operation.attributes["sym_name"]).value
        lowered.module.operation.attributes["sym_name"] = ir.StringAttr.get(name, lowered.module.context)
        return lowered

    def for_stock_tools(self) -> ir.Operation:
        """The torch dialect, without what only our lowering reads."""
        imported = self._imported
        imported.check_unchanged()
        state = {}
        with imported.module.context:
            for slot, entry in enumerate(imported.signature.state):
                outside = self._parameters.get(slot)
                initial = parameter_text(outside) if outside else imported.tensors[state_key(slot)]
                name = f"{resource_name(entry.spec.name)}.{slot}"
                state[slot] = stock_dialect.Global(name, initial, not (outside and outside.read_only))
        return stock_dialect.for_stock_tools(imported.module, imported.tensors, state)

    def _graphs(self, cpu: Cpu | None) -> dict[str, str]:
        """The lazy graph after each pass."""
        texts: dict[str, str] = {}
        lowering.plan(self._new_program(cpu), cpu, texts.__setitem__)
        return texts

    def graph(self, target: Target, precision: str) -> str:
        """The lazy graph after the last pass."""
        return [*self._graphs(_cpu(target, precision)).values()][-1]

    def for_compiler(
        self,
        target: Target,
        precision: str,
        tuned: bool,
        keep_ir: Path | None,
        share_weights: bool,
        take_kernels: lowering.TakeKernels | None,
    ) -> lowering.Lowered:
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
                keep("linalg", self.emit("linalg").module)
        stage = "tuned" if tuned else "linalg"
        lowered = self.emit(stage, target, precision, share_weights, is_saved=False, take_kernels=take_kernels)
        keep(stage, lowered.module)
        return lowered
