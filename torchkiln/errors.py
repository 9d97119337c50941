"""The exceptions that torchkiln raises."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

USE_OPTIMIZE = (
    "  torchkiln.optimize takes such a model: it runs what cannot be captured as Python, between compiled graphs."
)


class TorchkilnError(Exception):
    """The base of every error of ours."""


class ExportError(TorchkilnError, ValueError):
    """The model could not be captured with the given example arguments."""


@dataclass(frozen=True)
class Refusal:
    """One op that cannot be lowered, and where the model uses it."""

    op: str
    reason: str
    module_path: str
    source: str

    def __str__(self) -> str:
        return f"{self.op}: {self.reason} (in {self.module_path or 'the top module'}, at {self.source})"


class UnsupportedError(TorchkilnError, NotImplementedError):
    """The model uses ops that cannot be lowered. `refusals` lists them all."""

    def __init__(self, refusals: Sequence[Refusal]) -> None:
        super().__init__(refusals)
        self.refusals = tuple(dict.fromkeys(refusals))

    def __str__(self) -> str:
        return "\n  ".join(["torchkiln cannot lower these ops:", *map(str, self.refusals)])


class CompileError(TorchkilnError, RuntimeError):
    """IREE's compiler failed. The message names a saved reproducer."""


class ArtifactError(TorchkilnError, ValueError):
    """A file is not an artifact that this machine and version can load."""


class ResourceError(TorchkilnError, OSError):
    """The system ran out of something, such as disk space or processes."""


class ArgumentError(TorchkilnError, TypeError, ValueError):
    """A call's arguments do not fit what was exported."""


class ExecutionError(TorchkilnError, RuntimeError):
    """The compiled program met a value that eager PyTorch also rejects."""


class IndexOutOfRangeError(ExecutionError, IndexError):
    """An index, token or class label is out of range."""
