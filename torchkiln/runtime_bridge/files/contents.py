"""A file's bytes in aligned memory, which never silently turn into those of another file."""

from __future__ import annotations

import mmap
import os
import weakref

from zlib_ng import zlib_ng

from torchkiln.common.files import StrPath
from torchkiln.errors import ArtifactError

_LARGEST_COPIED = 8 << 20
_MAY_MAP = os.name != "nt"  # Windows can neither delete a mapped file nor rename another over it.


class Contents:
    """A large file is mapped, so that processes share it. A small one is copied."""

    def __init__(self, path: StrPath) -> None:
        self._name = os.fspath(path)
        self._checksum: int | None = None
        with open(path, "rb") as file:
            self._stamp = _stamp(file.fileno())
            if not (size := self._stamp[0]):
                raise ValueError("it is empty")
            self.is_mapped = size > _LARGEST_COPIED and _MAY_MAP
            if self.is_mapped:
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            else:
                self.data = mmap.mmap(-1, size)
                file.readinto(self.data)

    def note_checksum(self) -> None:
        """Reads the file, so that `check_unchanged` can tell a change of its date from one of its bytes."""
        if self.is_mapped and self._checksum is None:
            self._checksum = zlib_ng.crc32(self.data)
            self.data.madvise(mmap.MADV_DONTNEED)  # Only the pages that calls read count as this process's memory.

    def check_unchanged(self) -> None:
        """A mapping shows whatever is written into its file. Renaming a new file over it does no harm."""
        if not self.is_mapped or (stamp := _stamp(self._descriptor)) == self._stamp:
            return
        if self._checksum is None:
            is_same = stamp[:2] == self._stamp[:2]
        else:
            is_same = stamp[0] == self._stamp[0] and zlib_ng.crc32(self.data) == self._checksum
        if not is_same:
            raise ArtifactError(
                f"{self._name!r} has been written to since it was loaded, so load it again. To replace a file that is "
                "in use, rename a new one over it"
            )
        self._stamp = stamp


def _stamp(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
