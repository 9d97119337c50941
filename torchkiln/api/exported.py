"""An exported model: show it, save it at any stage, compile it, check it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from iree.compiler import ir

from torchkiln import frontend, lowering
from torchkiln.api import fingerprint, library
from torchkiln.api.checking import check_artifact
from torchkiln.api.comparison import Comparison, WithGradients, compare
from torchkiln.api.parameters import Marks
from torchkiln.api.saved_mlir import MlirSaver, add_chains
from torchkiln.api.stages import Stages
from torchkiln.common import panels
from torchkiln.common.collector import only_new_garbage
from torchkiln.common.files import StrPath, system_errors
from torchkiln.common.options import PRECISIONS, STAGES
from torchkiln.common.signature import Signature, state_key
from torchkiln.common.timing import timed
from torchkiln.errors import ArgumentError
from torchkiln.frontend import Imported
from torchkiln.runtime_bridge import cpu
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling import driver, flags, targets
from torchkiln.runtime_bridge.compiling.cache import Cache
from torchkiln.runtime_bridge.files.tensor_files import write_tensors
from torchkiln.runtime_bridge.metadata import ExternalWeight, Metadata, Target
from torchkiln.runtime_bridge.tensors import checksum

_TURBINE_PHASES = {
    "torch_ir": "torch",
    "import": "torch",
    "custom_op_expansion": "torch",
    "full": "linalg",
    "iree_internal": "linalg",
}


def _choice(name: str, value: Any, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


class ExportOutput:
    """What `aot.export` returns."""

    def __init__(
        self, imported: Imported, marks: Marks, model: Any, has_weights: bool = True, lends: bool = False
    ) -> None:
        """Unless it `has_weights`, the external ones are made up, as for a model on the meta device.

        If it `lends` them, whoever loads the artifact also gives the panels that its metadata lists.
        """
        self._imported, self._has_weights, self._lends = imported, has_weights, lends
        self._model = model
        self._shown = imported.module
        self._unedited_graph: bytes | None = None  # its digest, once the user has been given the module
        self._external = _external_weights(imported, marks)
        self._stages = Stages(imported, self._external, lends)
        self._fixed = _fixed_weights(imported, self._external)
        self.session = flags.CompilerSession()
        self.extras: dict[str, Any] = {}  # JSON that `compile` puts in the metadata
        # `compile` calls it with each new artifact that this machine can run. It raises if that differs from eager.
        self.check: Callable[[Artifact], None] | None = None
        if imported.references:
            self.check = functools.partial(
                check_artifact, imported.references, self._external_arrays(even_made_up=True)
            )

    @property
    def signature(self) -> Signature:
        """The methods' arguments and results, and the state."""
        return self._imported.signature

    @property
    def mlir_module(self) -> ir.Operation:
        """The live module in the torch dialect. Changes to it are compiled."""
        self._stages.expect_edits()
        self._unedited_graph = self._unedited_graph or fingerprint.graph_digest(self._imported.module)
        return self._shown.operation

    def _is_edited(self) -> bool:
        return self._unedited_graph is not None and self._unedited_graph != fingerprint.graph_digest(
            self._imported.module
        )

    def ignore_arguments(self, *names: str) -> None:
        """Lets calls give these keyword arguments, which the model never reads, such as a tokenizer's token types."""
        methods = tuple(dataclasses.replace(method, ignored=names) for method in self.signature.methods)
        self._imported = dataclasses.replace(
            self._imported, signature=dataclasses.replace(self.signature, methods=methods)
        )

    def print_readable(self, large_elements_limit: int = 50) -> None:
        limit = large_elements_limit
        print(self._shown.operation.get_asm(large_elements_limit=limit, large_resource_limit=limit))

    def verify(self) -> None:
        """Runs MLIR's verifier. `compare` checks the numbers."""
        self._shown.operation.verify()

    def import_to(self, import_to: str) -> None:
        """Moves `mlir_module` on to linalg, for iree-turbine's phases "full" and "iree_internal"."""
        phase = str(getattr(import_to, "name", import_to)).lower().replace("-", "_")
        _choice("import_to", phase, list(_TURBINE_PHASES))
        is_lowered = self._shown is not self._imported.module
        if _TURBINE_PHASES[phase] == "torch" and is_lowered:
            raise ArgumentError(f"the module is already past {phase!r}, and cannot go back")
        if _TURBINE_PHASES[phase] == "linalg" and not is_lowered:
            self._shown = self._stages.emit("linalg").module

    def save_mlir(
        self, file_path: StrPath | BinaryIO, stage: str = "linalg", *, target: str | None = None, precision: str = "f32"
    ) -> None:
        """Writes the "torch" dialect, portable "linalg", or the kernels "tuned" for `target`; bytecode for .mlirbc."""
        _choice("stage", stage, STAGES)
        _choice("precision", precision, PRECISIONS)
        resolved = targets.resolve_target(self.session.split(target)[0])
        saver = MlirSaver(self._stages, self.signature, self._external)
        saver.save(file_path, stage, resolved, precision, is_target_given=target is not None)

    def save_weights(self, path: StrPath) -> None:
        """Writes the external weights, as .irpa if the name says so, and as safetensors otherwise."""
        if not self._external:
            raise ArgumentError("this export has no external weights; export with external_weights=True")
        self._imported.check_unchanged()
        write_tensors(path, self._external_arrays())

    def _external_arrays(self, even_made_up: bool = False) -> dict[str, np.ndarray]:
        if not (self._has_weights or even_made_up):
            raise ArgumentError("this model was on the meta device, so it has no weights; give its checkpoint to load")
        return {weight.keys[0]: self._imported.tensors[state_key(weight.slot)] for weight in self._external}

    @timed("compile")
    @only_new_garbage()
    def compile(
        self,
        save_to: Any = None,
        *,
        target: str | Sequence[str] | None = None,
        precision: str = "f32",
        tuned: bool = True,
        cache: bool = True,
        keep_ir: StrPath | None = None,
        target_backends: str | Sequence[str] | None = None,
    ) -> Artifact:
        """Compiles for `target`, by default this machine, and also saves to the path or stream `save_to`.

        Several targets give one file that holds the weights once, from which `load` picks the best code for its CPU.
        `tuned=False` leaves the kernels to IREE. `keep_ir` names a folder for every stage's IR.
        """
        _choice("precision", precision, PRECISIONS)
        for backend in [target_backends] if isinstance(target_backends, str) else target_backends or ():
            _choice("target_backends", backend, ["llvm-cpu"])
        if not (save_to is None or isinstance(save_to, str | os.PathLike) or hasattr(save_to, "write")):
            raise ArgumentError(f"save_to must be a path, a binary stream or None, not {save_to!r}")
        names, extra_flags = self.session.split(target)
        resolved = targets.resolve_targets(names)
        stages = None if keep_ir is None else Path(keep_ir)
        store, key = Cache(), None
        check = None if self._is_edited() else self.check  # An edited graph is meant to differ from the model.
        is_repeatable = stages is None and flags.only_shape_the_artifact(extra_flags)
        if (
            cache
            and store.capacity > 0
            and is_repeatable
            and not fingerprint.uses_foreign_patterns(self._imported.module)
        ):
            key = self._cache_key((resolved, precision, tuned, extra_flags, check is not None))
        artifact = store.get(key) if key else None
        if artifact is None:
            lower = functools.partial(self._lower, precision=precision, tuned=tuned, share_weights=len(resolved) > 1)
            artifact = driver.compile_targets(lower, resolved, extra_flags, stages, cache)
            approve = functools.partial(_check_each_target, check, artifact)
            if key:
                store.put(key, artifact, approve)
            else:
                approve()
        if isinstance(save_to, str | os.PathLike):
            artifact.save(save_to)
        elif save_to is not None:
            with system_errors("cannot write the artifact"):
                save_to.write(bytes(artifact.map_memory()))
        return artifact

    def save_library(
        self,
        folder: StrPath,
        *,
        target: str | Sequence[str] | None = None,
        precision: str = "f32",
        tuned: bool = True,
        name: str | None = None,
    ) -> None:
        """Compiles to C source, objects and a weights file, which need neither Python nor IREE's runtime.

        The C names start with `name`, by default the folder's. Several targets must be of one architecture.
        """
        _choice("precision", precision, PRECISIONS)
        names, extra_flags = self.session.split(target)
        if self.check:  # It runs an artifact, whose bits the library shares.
            self.compile(target=target, precision=precision, tuned=tuned)

        def lower(
            target: Target, take_kernels: lowering.TakeKernels | None, share_weights: bool
        ) -> tuple[ir.Module, Metadata]:
            return self._lower(target, None, take_kernels, precision, tuned, share_weights)

        library.save_library(folder, name, lower, names, extra_flags, self._external_arrays())

    @timed("hash")
    def _cache_key(self, options: object) -> str:
        imported = self._imported
        imported.check_unchanged()
        outside = {state_key(weight.slot) for weight in self._external}
        inside = {key: array for key, array in imported.tensors.items() if key not in outside}
        settings = (options, self._lends, self.signature, self._external, self._fixed, self.extras, driver.IREE_VERSION)
        return fingerprint.cache_key(fingerprint.graph_digest(imported.module), inside, settings)

    @timed("lower")
    def _lower(
        self,
        target: Target,
        keep_ir: Path | None,
        take_kernels: lowering.TakeKernels | None,
        precision: str,
        tuned: bool,
        share_weights: bool,
    ) -> tuple[ir.Module, Metadata]:
        lowered = self._stages.for_compiler(target, precision, tuned, keep_ir, share_weights, take_kernels)
        add_chains(lowered.module, self.signature)
        metadata = Metadata(
            self.signature,
            target,
            driver.IREE_VERSION,
            precision=precision,
            kernels=lowered.kernels,
            external=self._external,
            fixed=self._fixed,
            extras=self.extras | ({panels.KEY: lowered.panels} if lowered.panels else {}),
        )
        return lowered.module, metadata

    def compare(
        self,
        /,
        *args: Any,
        method: str | None = None,
        tolerance: float | None = None,
        artifact: Artifact | None = None,
        **kwargs: Any,
    ) -> Comparison:
        """Runs the compiled model beside eager, and if they differ, finds the first layer that does.

        `tolerance` is a share of each result's largest magnitude. `artifact` defaults to a fresh `compile()`.
        """
        names = [each.name for each in self.signature.methods]
        is_training = any(entry.role == "hyperparameter" for entry in self.signature.state)
        method = method or ("gradients" if is_training else names[0] if len(names) == 1 else "main")
        _choice("method", method, ["gradients"] if is_training else names)
        weights = self._external_arrays() or None
        program = self._imported.programs[method]
        model = WithGradients(self._model) if is_training else self._model
        unchecked = copy.copy(self)  # A wrong artifact is what this is for.
        unchecked.check = None
        compiled = artifact or unchecked.compile()

        def compile_probe(probe: torch.nn.Module, inputs: list[Any]) -> Artifact:
            imported = frontend.import_model(probe, inputs, supported=lowering.supported_ops(), verify=False)
            settings = compiled.metadata
            return ExportOutput(imported, {}, probe).compile(
                precision=settings.precision, tuned=bool(settings.kernels), cache=False
            )

        return compare(model, program, compiled, weights, method, args, kwargs, tolerance, compile_probe)


def _check_each_target(check: Callable[[Artifact], None] | None, artifact: Artifact) -> None:
    for each in artifact.targets:
        if check and not cpu.obstacle(each):
            with timed("check against eager"):
                check(artifact.for_target(each))


def _external_weights(imported: Imported, marks: Marks) -> tuple[ExternalWeight, ...]:
    written = set()
    for function in imported.module.body.operations:
        for attributes in function.attributes["res_attrs"] if "res_attrs" in function.attributes else ():
            if "torchkiln.state" in attributes:
                written.add(attributes["torchkiln.state"].value)
    found = []
    for slot, entry in enumerate(imported.signature.state):
        name = next((name for name in (entry.spec.name, *entry.aliases) if name in marks), None)
        if name is not None and 0 not in entry.spec.shape:
            found.append(ExternalWeight(slot, *marks[name], read_only=slot not in written))
    return tuple(found)


def _fixed_weights(imported: Imported, external: tuple[ExternalWeight, ...]) -> dict[str, int]:
    """Lets `load_state_dict` take the model's whole state dict, as long as it changes only what can change."""
    state = imported.signature.state
    if len(state) == sum(weight.read_only for weight in external):
        return {}
    changing = {name for entry in state for name in (entry.spec.name, *entry.aliases)}
    weights = {name: tensor for program in imported.programs.values() for name, tensor in program.state_dict.items()}
    plain = (torch.Tensor, torch.nn.Parameter)
    return {
        name: checksum(tensor) for name, tensor in weights.items() if name not in changing and type(tensor) in plain
    }
