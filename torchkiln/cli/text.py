"""Text that the command line is given, and the tokenizer that it keeps in an artifact."""

from __future__ import annotations

import io
import sys

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.text.tokenizer import KEY, Text, describe_tokenizer

__all__ = ["KEY", "Text", "describe_tokenizer", "standard_input"]


def standard_input() -> str:
    """All of it, but for a file's last line break."""
    try:
        return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().rstrip("\n")
    except UnicodeError:
        raise ArgumentError("standard input is not UTF-8 text") from None
