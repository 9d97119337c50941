"""Runs a new artifact on its export's examples, and refuses it unless it gives eager's results."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import psutil
import torch

from torchkiln.errors import ArgumentError, ExecutionError, ExportError
from torchkiln.frontend.proof.reference import Reference
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.module import LoadedModule
from torchkiln.runtime_bridge.weights import LentWeights

DIFFERS = "does not give eager's answer"
_ADVICE = "This is a fault of torchkiln, or of a decomposition or pattern that you registered."


def check_artifact(references: Sequence[Reference], weights: Mapping[str, np.ndarray], artifact: Artifact) -> None:
    """Each method starts from a fresh state. `weights` are the external ones."""
    if sum(array.nbytes for array in weights.values()) > psutil.virtual_memory().total // 2:
        return  # A load packs its own copy of them, so this machine cannot run the artifact beside the export.
    load = functools.partial(LoadedModule, artifact, None, LentWeights(weights) or None, verify=False, seed=0)
    module = None
    for reference in references:
        _check(reference, module := module or load(), artifact)
        module = None if reference.changes_state else module


@torch.no_grad()
def _check(reference: Reference, module: LoadedModule, artifact: Artifact) -> None:
    subject = f"the compiled {reference.method}, for {artifact.metadata.target.name},"
    inputs = reference.inputs()
    try:
        outputs = module[reference.method].call_flat(inputs)
    except (ArgumentError, ExecutionError) as error:
        raise ExportError(
            f"{subject} fails on the example arguments, which eager takes: {error}\n  Export it with other examples, "
            "or with verify=False to compile it unchecked"
        ) from error
    if found := reference.first_difference(outputs, inputs, module._state.tensor, artifact.metadata.precision):
        raise ExportError(
            f"{subject} {DIFFERS} on the example arguments: {found.name} is off by "
            f"{found.max_error:.3g} ({found.relative_error:.3g} relative), which rounding does not explain. {_ADVICE} "
            "The export's `compare` names the first layer that differs"
        )
