"""Files of named tensors."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np

from torchkiln.errors import ArtifactError
from torchkiln.files import StrPath, replacing

_CHECKPOINT_KEY = "torchkiln.checkpoint"
_CHECKPOINT_VERSION = "1"


def write_checkpoint(path: StrPath, tensors: Mapping[str, np.ndarray]) -> None:
    import safetensors.numpy

    with replacing(path) as scratch:
        safetensors.numpy.save_file(dict(tensors), scratch, {_CHECKPOINT_KEY: _CHECKPOINT_VERSION})


def read_checkpoint(path: StrPath) -> dict[str, np.ndarray]:
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ArtifactError(f"cannot read {os.fspath(path)!r}: {error}") from None
