"""What an artifact says about itself, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from torchkiln.common.signature import KernelRecord, LayoutGuard, Method, Signature, StateEntry, TensorSpec
from torchkiln.errors import ArtifactError
from torchkiln.version import __version__

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Target:
    architecture: str
    triple: str
    cpu: str
    features: tuple[str, ...]  # LLVM's names, without "+"
    name: str = field(default="", compare=False)  # as it was given to `compile`


@dataclass(frozen=True)
class ExternalWeight:
    """A state slot whose initial value is an IREE parameter, found at load."""

    slot: int
    scope: str
    keys: tuple[str, ...]  # the compiled code asks for the first; a file may hold a tied weight under any
    read_only: bool  # used in place, where other state is copied


@dataclass(frozen=True)
class Metadata:
    signature: Signature
    target: Target
    iree_version: str
    torchkiln_version: str = __version__
    format: int = FORMAT_VERSION
    precision: str = "f32"
    kernels: dict[str, list[KernelRecord]] = field(default_factory=dict)
    external: tuple[ExternalWeight, ...] = ()
    fixed: dict[str, int] = field(default_factory=dict)  # checksums of the compiled-in weights, beside state
    extras: dict[str, Any] = field(default_factory=dict)  # JSON for what is built on a module, such as a tokenizer

    @property
    def has_state(self) -> bool:
        """Whether anything in a loaded module can change."""
        return len(self.signature.state) > sum(weight.read_only for weight in self.external)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Metadata:
        data = json.loads(text)
        if (found := data["format"]) not in range(1, FORMAT_VERSION + 1):
            raise ArtifactError(
                f"it has format version {found}, from torchkiln {data.get('torchkiln_version')}, and torchkiln "
                f"{__version__} reads up to {FORMAT_VERSION}. Upgrade torchkiln, or compile the model again"
            )
        methods = tuple(map(_method, data["signature"]["methods"]))
        state = tuple(_build(StateEntry, entry, spec=_spec(entry["spec"])) for entry in data["signature"]["state"])
        kernels = {name: [_build(KernelRecord, row) for row in rows] for name, rows in data["kernels"].items()}
        target = _build(Target, data["target"])
        external = tuple(_build(ExternalWeight, weight) for weight in data.get("external", ()))
        return _build(cls, data, signature=Signature(methods, state), target=target, kernels=kernels, external=external)


def _build(cls: Any, data: dict[str, Any], **parsed: Any) -> Any:
    """Fields that a later release has added within this format version are passed over."""
    known = {item.name for item in dataclasses.fields(cls)}
    plain = {key: tuple(value) if isinstance(value, list) else value for key, value in data.items() if key in known}
    return cls(**{**plain, **parsed})


def _spec(data: dict[str, Any]) -> TensorSpec:
    return _build(TensorSpec, data)


def _method(data: dict[str, Any]) -> Method:
    return _build(
        Method,
        data,
        inputs=tuple(map(_spec, data["inputs"])),
        outputs=tuple(map(_spec, data["outputs"])),
        ranges={symbol: tuple(bounds) for symbol, bounds in data["ranges"].items()},
        layouts=tuple(_build(LayoutGuard, guard) for guard in data.get("layouts", ())),
    )
