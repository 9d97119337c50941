"""One tensor of a file."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from zlib_ng import zlib_ng

from torchkiln.common.arrays import numpy_dtype
from torchkiln.runtime_bridge.files.contents import Contents
from torchkiln.runtime_bridge.tensors import as_bytes

UNTYPED = "bytes"  # the dtype of an archive's entry that does not say what it holds


@dataclass(frozen=True)
class Stored:
    dtype: str  # PyTorch's name; else UNTYPED, or the file's own name for a type that we do not compute in
    shape: tuple[int, ...]
    data: np.ndarray  # its bytes
    checksum: int | None = None  # as the file records it
    source: Contents | None = None  # the file that `data` lies in

    @classmethod
    def of(cls, array: np.ndarray) -> Stored:
        return cls(array.dtype.name, array.shape, as_bytes(array))

    def array(self) -> np.ndarray:
        """Raises TypeError for a dtype that NumPy cannot hold."""
        return self.data if self.dtype == UNTYPED else self.data.view(numpy_dtype(self.dtype)).reshape(self.shape)

    def with_checksum(self, name: str) -> Stored:
        description = f"{name}:{self.dtype}{list(self.shape)}".encode(errors="backslashreplace")
        return replace(self, checksum=zlib_ng.crc32(self.data.data, zlib_ng.crc32(description)))

    def is_intact(self, name: str) -> bool:
        return self.checksum is None or self.checksum == self.with_checksum(name).checksum
