"""Whether this machine and this IREE runtime can run an artifact."""

from __future__ import annotations

from iree.runtime import version as runtime_version

from torchkiln.errors import ArtifactError
from torchkiln.runtime_bridge import cpu
from torchkiln.runtime_bridge.artifact import Artifact


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def check_compatible(artifact: Artifact) -> None:
    """IREE itself would run into an illegal instruction."""
    target, made_with = artifact.metadata.target, _minor(artifact.metadata.iree_version)
    if made_with != _minor(runtime_version.VERSION):
        cause = (
            f"it was compiled with IREE {made_with}, and this is IREE's runtime {runtime_version.VERSION}. "
            f"Run pip install 'iree-base-runtime=={made_with}.*', or compile the model again"
        )
    elif target.architecture != cpu.host_architecture():
        cause = (
            f"it was compiled for {target.architecture}, and this machine is {cpu.host_architecture()}. "
            "Compile the model again with a target for this machine"
        )
    elif missing := sorted(cpu.absent_features().intersection(target.features)):
        older = 'an older target such as "x86-64-v2"' if target.architecture == "x86_64" else "a plainer target"
        cause = (
            f"it was compiled for {target.cpu}, and this CPU lacks {', '.join(missing)}. "
            f"Compile the model again on this machine, or for {older}"
        )
    else:
        return
    raise ArtifactError(f"cannot load {artifact.name}: {cause}")
