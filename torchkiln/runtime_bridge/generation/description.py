"""What an artifact says about its generator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln.errors import ArtifactError
from torchkiln.runtime_bridge.artifact import Artifact

KEY = "generator"  # among the metadata's extras
_VERSION = 2


@dataclass(frozen=True)
class Description:
    max_length: int
    max_batch: int
    vocabulary: int
    source_vocabulary: int  # of an encoder that takes tokens
    takes_positions: bool  # if not, a token's position is its column, and a prompt cannot be padded on the left
    defaults: dict[str, Any]  # keywords of `generate`
    speech: dict[str, Any] | None  # the tokens that name languages and tasks
    longest_step: int | None = None  # the most tokens of one call, if a sliding layer's ring limits them
    ring_slots: int | None = None  # how many of the last columns such a layer keeps
    is_recurrent: bool = False  # whether a layer keeps a state, which cannot go back to an earlier token
    has_f16_cache: bool = False
    reorders: bool = False  # whether it has the method that beams need
    # If it has the methods `contents` and `restore`: where a transformers cache has each of their tensors.
    contents: Sequence[Sequence[Any]] = ()
    cross_layers: Sequence[int] = ()  # those of `cross_contents`
    version: int = _VERSION

    @staticmethod
    def of(artifact: Artifact) -> Description:
        stored = artifact.metadata.extras.get(KEY)
        if stored is None:
            raise ArtifactError(
                f"{artifact.name} is not a generator: make one with aot.export_generator, or use torchkiln.load"
            )
        if stored["version"] > _VERSION:
            raise ArtifactError(f"{artifact.name} is a generator from a newer torchkiln; upgrade, or compile it again")
        return Description(**stored)
