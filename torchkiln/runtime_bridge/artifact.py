"""A compiled model: an ordinary .vmfb file with our metadata inside, or a bundle of them for several CPUs."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import Any

from torchkiln.common.files import StrPath, replacing
from torchkiln.errors import ArgumentError, ArtifactError
from torchkiln.runtime_bridge import cpu
from torchkiln.runtime_bridge.files import bundle, seal
from torchkiln.runtime_bridge.files.contents import Contents
from torchkiln.runtime_bridge.files.kinds import Kind, refuse_other_kinds
from torchkiln.runtime_bridge.metadata import Metadata, Target


class Artifact:
    """A compiled model, as `compile` returns it and `torchkiln.load` takes it.

    `metadata` describes the code for that one of `targets` which suits this CPU best.
    """

    def __init__(self, data: mmap.mmap, name: str, file: Contents | None = None) -> None:
        self._data, self._file = data, file
        self.name = name
        try:
            seal.check_ends(data)
            offsets = bundle.module_offsets(data)
            modules = [Metadata.from_json(seal.read_json(data, offset)) for offset in offsets]
        except (ValueError, KeyError) as error:
            raise ArtifactError(f"cannot load {name}: {error}") from None
        self.targets = tuple(metadata.target for metadata in modules)
        self._offsets = dict(zip(self.targets, offsets))
        self._modules = dict(zip(self.targets, modules))
        self.metadata = max(modules, key=lambda metadata: cpu.preference(metadata.target))

    @classmethod
    def open(cls, path: StrPath, name: str | None = None) -> Artifact:
        """Opens a file, which may be read-only. A large one is mapped, and the mapping outlives the file's name."""
        name = name or repr(os.fspath(path))
        refuse_other_kinds(path, Kind.ARTIFACT)
        if not os.path.isfile(path) or not os.path.getsize(path):  # such as a pipe
            return cls.from_bytes(Path(path).read_bytes(), name)
        file = Contents(path)
        return cls(file.data, name, file)

    @classmethod
    def from_bytes(cls, content: bytes | bytearray | memoryview, name: str = "the artifact") -> Artifact:
        size = memoryview(content).nbytes
        if not size:
            raise ArtifactError(f"cannot load {name}: it is empty")
        data = mmap.mmap(-1, size)  # IREE needs aligned memory
        data.write(content)
        return cls(data, name)

    @property
    def mapped_files(self) -> list[Contents]:
        """The file that its bytes lie in, if they are not a copy."""
        return [self._file] if self._file and self._file.is_mapped else []

    def for_target(self, target: Target) -> Artifact:
        """The same bytes, from which `load` takes the code for this one of `targets`."""
        chosen = object.__new__(Artifact)
        vars(chosen).update(vars(self), metadata=self._modules[target])
        return chosen

    def map_memory(self) -> memoryview:
        """The file's bytes, aligned as `iree.runtime.VmModule.wrap_buffer` needs them."""
        for file in self.mapped_files:
            file.check_unchanged()
        return memoryview(self._data)

    def module_memory(self) -> memoryview:
        """The same, from where the module for this CPU starts."""
        return self.map_memory()[self._offsets[self.metadata.target] :]

    def _unmap_read_pages(self) -> None:
        """They come back when they are read again: the mapping is shared, so nothing is lost."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._data.madvise(mmap.MADV_DONTNEED)

    def verify(self, insist: bool = True) -> None:
        """Reads the whole file, and raises ArtifactError unless it matches its checksum.

        Unless we `insist`, a file from before there was such a checksum passes. Opening a file checks only its ends.
        """
        try:
            self.map_memory().release()
            seal.check_whole(self._data, insist)
        except ArtifactError as error:
            raise ArtifactError(f"cannot verify {self.name}: {error}") from None
        if self._file:
            self._file.note_checksum()

    def extract(self, target: str) -> Artifact:
        """The code for one target, named as it was to `compile`, with its weights: an ordinary .vmfb for any IREE."""
        names = {each.name or each.cpu: each for each in self.targets}
        if target not in names:
            raise ArgumentError(f"{self.name} has no target {target!r}; it has {', '.join(map(repr, names))}")
        if len(self.targets) == 1:
            return self
        self.verify()  # or damage would get a checksum of its own
        return Artifact(bundle.extract(self.map_memory()[self._offsets[names[target]] :]), self.name)

    def save(self, path: StrPath) -> None:
        with replacing(path) as scratch:
            scratch.write_bytes(self.map_memory())

    def __len__(self) -> int:
        return len(self._data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact.from_bytes, (bytes(self.map_memory()), self.name)

    def __repr__(self) -> str:
        methods = ", ".join(method.name for method in self.metadata.signature.methods)
        cpus = ", ".join(target.name or target.cpu for target in self.targets)
        return f"<torchkiln.Artifact {methods} for {cpus}, {len(self):,} bytes>"
