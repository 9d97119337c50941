"""Tells what a file is from its content, so that one of the wrong kind is not called damaged. Nothing is unpickled."""

from __future__ import annotations

import enum
import os
import re
import zipfile
from typing import BinaryIO

from torchkiln.common.files import StrPath
from torchkiln.errors import ArtifactError

_EXPORT = "torchkiln.aot.export(model, *example_inputs).compile(path)"
_HEAD_BYTES = 1 << 16
_PICKLE_BYTES = 16 << 20
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # of files from before torch.save wrote zips


class Kind(enum.Enum):
    """What a file is called, and what to do with one."""

    ARTIFACT = "a compiled model", "Give it to torchkiln.load as the artifact"
    WEIGHTS = "a file of weights", "Give it as the weights of an artifact that was exported with external_weights=True"
    SHARD_INDEX = "an index of sharded weights", WEIGHTS[1]
    EXPORTED_PROGRAM = "a program from torch.export", "Compile it with: torchkiln compile FILE -o model.vmfb"
    PICKLED_MODEL = "a pickled PyTorch model", f"If you trust it, torch.load it with weights_only=False; then {_EXPORT}"
    STATE_DICT = (
        "a state dict from torch.save, which holds weights but no model",
        f"Load it into its model, then {_EXPORT}. As weights, pass torch.load(path), or save it as safetensors",
    )
    TORCHSCRIPT = "a TorchScript model", f"torchkiln compiles the nn.Module that it was made from: {_EXPORT}"
    ONNX = "an ONNX model", TORCHSCRIPT[1]
    GGUF = "a GGUF model", TORCHSCRIPT[1]
    NUMPY = "a NumPy file", "Give it as an input, or pass dict(numpy.load(path)) as weights"
    PICKLE = "a Python pickle", "If you trust it, open it with pickle.load"
    LFS_POINTER = "a Git LFS pointer", "Fetch the real file with: git lfs pull"


_BEGINNINGS = {
    Kind.WEIGHTS: rb"IRPA|.{4}\0\0\0\0\s*\{",
    Kind.ARTIFACT: rb"(.{8})?IREE",
    Kind.SHARD_INDEX: rb'\s*\{.*"weight_map"\s*:',
    Kind.GGUF: rb"GGUF",
    Kind.NUMPY: rb"\x93NUMPY",
    Kind.LFS_POINTER: rb"version https://git-lfs",
    # The field ir_version, and then the tag of another of ModelProto's fields.
    Kind.ONNX: rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
    Kind.PICKLE: rb"\x80[\x02-\x05]",
}


def identify(path: StrPath) -> Kind | None:
    if not os.path.isfile(path):  # reading a pipe would use it up
        return None
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(b"PK\x03\x04"):
            return _identify_zip(file)
        kind = next((kind for kind, start in _BEGINNINGS.items() if re.match(start, head, re.DOTALL)), None)
        if kind is Kind.PICKLE and (_TORCH_MAGIC in head[:32] or b"torch.nn.modules" in head):
            return _identify_saved(head + file.read(_PICKLE_BYTES))
        return kind


def _identify_zip(file: BinaryIO) -> Kind | None:
    try:
        with zipfile.ZipFile(file) as archive:
            names = {name.split("/", 1)[-1]: name for name in archive.namelist()}
            if names.keys() & {"archive_format", "serialized_exported_program.json"}:
                return Kind.EXPORTED_PROGRAM
            if "constants.pkl" in names:
                return Kind.TORCHSCRIPT
            if "data.pkl" in names:
                with archive.open(names["data.pkl"]) as pickled:
                    return _identify_saved(pickled.read(_PICKLE_BYTES))
            return Kind.NUMPY if any(name.endswith(".npy") for name in names) else None
    except Exception:  # a damaged zip raises errors of many types
        return None


def _identify_saved(pickled: bytes) -> Kind:
    """Every pickled nn.Module has this attribute."""
    return Kind.PICKLED_MODEL if b"_forward_hooks" in pickled else Kind.STATE_DICT


def refuse_other_kinds(path: StrPath, *wanted: Kind) -> Kind | None:
    """The file's kind, if it is a wanted one or is not known. Any other is refused by name, with what to do."""
    kind = identify(path)
    if kind is None or kind in wanted:
        return kind
    name, advice = kind.value
    raise ArtifactError(f"{os.fspath(path)!r} is {name}, not {wanted[0].value[0]}. {advice}")
