"""Whether this machine and this IREE runtime can run an artifact. IREE itself would run into an illegal instruction."""

from __future__ import annotations

from torchkiln.errors import ArtifactError
from torchkiln.runtime_bridge import cpu
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.binding import RUNTIME_VERSION


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def check_compatible(artifact: Artifact) -> None:
    made_with = _minor(artifact.metadata.iree_version)
    if made_with != _minor(RUNTIME_VERSION):
        raise ArtifactError(
            f"cannot load {artifact.name}: it was compiled with IREE {made_with}, and this is IREE's runtime "
            f"{RUNTIME_VERSION}. Run pip install 'iree-base-runtime=={made_with}.*', or compile the model again"
        )
    if cpu.obstacle(artifact.metadata.target):
        causes = "; ".join(map(cpu.obstacle, artifact.targets))
        older = 'an older target such as "x86-64-v2"' if cpu.host_architecture() == "x86_64" else "a plainer target"
        raise ArtifactError(
            f"cannot load {artifact.name}: {causes}. Compile the model again on this machine, or for {older}"
        )
