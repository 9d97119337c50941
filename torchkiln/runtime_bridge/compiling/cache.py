"""Compiled artifacts on disk, by key.

An entry is named `<key>-<checksum>.vmfb` and appears by a rename, so processes need no lock. The cache only ever saves
time: an entry that is damaged, or a folder that cannot be used, means that the model is compiled again.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from pathlib import Path

from zlib_ng import zlib_ng

from torchkiln.common.files import replacing
from torchkiln.common.threads import Helpers
from torchkiln.errors import ArgumentError, ArtifactError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling import kernel_cache

_DEFAULT_MEGABYTES = 4096
_MAX_ENTRIES, _MAX_KERNELS = 1000, 5000
_KERNELS_SHARE = 8  # Machine code takes at most one part in so many.
_HEX = "[0-9a-f]" * 32  # Files without so many digits in their name are not ours.


class Cache:
    def __init__(self) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self.folder = Path(os.environ.get("TORCHKILN_CACHE_DIR") or Path(home, "torchkiln"))
        self.folder = Path(os.path.expanduser(self.folder))
        megabytes = os.environ.get("TORCHKILN_CACHE_MB") or _DEFAULT_MEGABYTES
        try:
            self.capacity = int(float(megabytes) * 2**20)
        except (ValueError, OverflowError):
            raise ArgumentError(f"TORCHKILN_CACHE_MB must be a number of megabytes, not {megabytes!r}") from None
        if str(self.folder).startswith("~"):  # This user has no home, as in many containers.
            self.capacity = 0

    def get(self, key: str) -> Artifact | None:
        with contextlib.suppress(OSError):
            for path in self.folder.glob(f"{key}-*.vmfb"):
                with contextlib.suppress(ArtifactError, ValueError), open(path, "rb") as file:
                    # A copy, because a mapping would turn later damage to the entry into a crash.
                    data = mmap.mmap(-1, os.fstat(file.fileno()).st_size or 1)
                    file.readinto(data)
                    if path.name == _entry_name(key, data):
                        with contextlib.suppress(OSError):
                            os.utime(path)
                        return Artifact(data, "the compiled model")
                path.unlink(missing_ok=True)
        return None

    def put(self, key: str, artifact: Artifact, approve: Callable[[], None] = lambda: None) -> None:
        """The entry is written while `approve` runs, and appears unless that raises."""
        verdict: Future[bool] = Future()
        with Helpers("write to the cache") as writer:
            writer.submit(self._write, key, artifact, verdict)
            try:
                approve()
                verdict.set_result(True)
            finally:
                verdict.cancel()

    def _write(self, key: str, artifact: Artifact, verdict: Future[bool]) -> None:
        if len(artifact) > self.capacity:
            return
        with contextlib.suppress(OSError, CancelledError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.folder / _entry_name(key, artifact.map_memory()), durable=False) as scratch:
                with open(scratch, "rb+") as file:  # After a truncation, ext4 would wait for the disk as it closes.
                    file.write(artifact.map_memory())
                verdict.result()
            room = max(self.capacity - self.evict_kernels(), len(artifact))
            _evict(self.folder.glob(f"*{_HEX}*.vmfb"), room, _MAX_ENTRIES)

    @property
    def kernel_folder(self) -> Path:
        """Where the compiler process keeps machine code."""
        return self.folder.absolute() / "kernels"

    def evict_kernels(self) -> int:
        """Holds the kernels to their share of the capacity, and returns their bytes."""
        with contextlib.suppress(OSError):
            paths = self.kernel_folder.glob(f"{_HEX}*{kernel_cache.SUFFIX}")
            return _evict(paths, self.capacity // _KERNELS_SHARE, _MAX_KERNELS)
        return 0


def _evict(paths: Iterable[Path], capacity: int, most: int) -> int:
    """Removes the least recently used entries, and returns the bytes of the others. Links to one file count once."""
    entries = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size / max(status.st_nlink, 1), path))
    total = kept = 0.0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if round(total) > capacity or count > most:
            path.unlink(missing_ok=True)
        else:
            kept = total
    return round(kept)


def _entry_name(key: str, content: mmap.mmap | memoryview) -> str:
    return f"{key}-{zlib_ng.crc32(content):08x}.vmfb"
