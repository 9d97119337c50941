"""Machine code on disk, by a key for each kernel.

Kernels that were compiled together share a file, which has a hard link `<key>.kernel` for each of them. As with
artifacts, an entry that is damaged, or a folder that cannot be used, means only that the kernel is compiled again.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

SUFFIX = ".kernel"

_DIGEST_BYTES = 32


@dataclass(eq=False)
class Group:
    elf: bytes
    kernels: dict[str, tuple[str, int]]  # by key: its function's name, and the bytes of local memory that it needs

    def to_bytes(self) -> bytes:
        contents = json.dumps(self.kernels).encode() + b"\n" + self.elf
        return hashlib.sha256(contents).digest() + contents

    @classmethod
    def from_bytes(cls, data: bytes) -> Group:
        if hashlib.sha256(contents := data[_DIGEST_BYTES:]).digest() != data[:_DIGEST_BYTES]:
            raise ValueError("the kernels do not match their checksum")
        index, _, elf = contents.partition(b"\n")
        return cls(elf, json.loads(index))


def find(folder: str, keys: Iterable[str]) -> Iterator[Group]:
    found: set[str] = set()
    for key in keys:
        with contextlib.suppress(OSError, ValueError):
            if key not in found:
                with open(path := os.path.join(folder, key + SUFFIX), "rb") as file:
                    group = Group.from_bytes(file.read())
                found.update(group.kernels)
                yield group
                os.utime(path)


def store(folder: str, group: Group) -> None:
    with contextlib.suppress(OSError):
        for each in (os.path.dirname(folder), folder):
            os.makedirs(each, mode=0o700, exist_ok=True)
        # If this process is killed, what it leaves is evicted as any other entry is.
        scratch, link = (os.path.join(folder, os.urandom(16).hex() + SUFFIX) for _ in range(2))
        try:
            with open(scratch, "xb") as file:
                file.write(group.to_bytes())
            for key in group.kernels:
                os.link(scratch, link)
                os.replace(link, os.path.join(folder, key + SUFFIX))
        finally:
            os.unlink(scratch)
