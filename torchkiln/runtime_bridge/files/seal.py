"""The text that marks an artifact, and the size and checksums in it.

It is a marker, the file's size, a checksum of the file's two ends, and JSON, whose first value is a checksum of the
whole file. A reader finds it, and can explain a refusal, even where this IREE runtime cannot parse the file.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterable

from zlib_ng import zlib_ng

from torchkiln.errors import ArtifactError

_MARKER = b"torchkiln-artifact:"
_SEAL_LENGTH = 24  # hexadecimal digits: the file's size, then the checksum of its ends
_WHOLE_KEY = b'{"checksum":"'
_WHOLE_LENGTH = 8
_END_BYTES = 4 << 20  # These are checked even where the whole file is not.
_SEARCHED_BYTES = 256 << 20
_ADVICE = "Copy it again, or compile the model again"


def blank(json_object: str) -> str:
    """The text, with room for what `apply` records."""
    return f'{_MARKER.decode()}{"0" * _SEAL_LENGTH}{_WHOLE_KEY.decode()}{"0" * _WHOLE_LENGTH}",{json_object[1:]}'


def apply(data: mmap.mmap) -> None:
    start = _find(data)
    digits = start + _SEAL_LENGTH + len(_WHOLE_KEY)
    data[digits : digits + _WHOLE_LENGTH] = _whole_checksum(data, start)
    data[start : start + _SEAL_LENGTH] = _size_and_ends(data, start)


def read_json(data: mmap.mmap, offset: int = 0) -> bytes:
    after = _find(data, offset) + _SEAL_LENGTH
    return data[after : data.find(b"\0", after)]


def check_ends(data: mmap.mmap) -> None:
    start = _find(data)
    recorded = data[start : start + _SEAL_LENGTH]
    if recorded != _size_and_ends(data, start):
        size = int(recorded[:16], 16) if not recorded.strip(b"0123456789abcdef") and recorded.isalnum() else 0
        cause = f"cut short: it has {len(data):,} of {size:,} bytes" if len(data) < size else "damaged"
        raise ArtifactError(f"it is {cause}. {_ADVICE}")


def check_whole(data: mmap.mmap, insist: bool) -> None:
    """Format 1 has no checksum of a file's middle, which is an error only if we `insist`."""
    check_ends(data)
    start = _find(data)
    after = start + _SEAL_LENGTH
    digits = after + len(_WHOLE_KEY)
    if len(data) <= after + 2 * _END_BYTES:  # its ends are all of it
        return
    if data[after:digits] != _WHOLE_KEY:
        if not insist:
            return
        raise ArtifactError("an earlier torchkiln wrote it, with no checksum of its middle. Compile the model again")
    if data[digits : digits + _WHOLE_LENGTH] != _whole_checksum(data, start):
        raise ArtifactError(f"it is damaged. {_ADVICE}")


def _find(data: mmap.mmap, offset: int = 0) -> int:
    is_iree = b"IREE" in data[offset : offset + 4096]
    found = data.find(_MARKER + b"00", offset, offset + _SEARCHED_BYTES) if is_iree else -1
    if found < 0:
        raise ArtifactError("it is not a torchkiln artifact, or only the beginning of one")
    return found + len(_MARKER)


def _checksum(data: mmap.mmap, spans: Iterable[slice]) -> bytes:
    checksum = 0
    with memoryview(data) as view:
        for span in spans:
            checksum = zlib_ng.crc32(view[span], checksum)
    return b"%08x" % checksum


def _size_and_ends(data: mmap.mmap, start: int) -> bytes:
    after = start + _SEAL_LENGTH
    head_end = after + _END_BYTES
    spans = slice(start), slice(after, head_end), slice(max(head_end, len(data) - _END_BYTES), None)
    return b"%016x" % len(data) + _checksum(data, spans)


def _whole_checksum(data: mmap.mmap, start: int) -> bytes:
    return _checksum(data, [slice(start), slice(start + _SEAL_LENGTH + len(_WHOLE_KEY) + _WHOLE_LENGTH, None)])
