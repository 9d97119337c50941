"""Text that the command line is given, and the tokenizer that it keeps in an artifact."""

from __future__ import annotations

import io
import sys

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.text.tokenizer import KEY, Text, describe_tokenizer

__all__ = ["KEY", "Text", "describe_tokenizer", "lines_of_standard_input", "standard_input"]


def standard_input() -> str:
    """All of it, but for a file's last line break."""
    try:
        return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().rstrip("\n")
    except UnicodeError:
        raise ArgumentError("standard input is not UTF-8 text") from None


def lines_of_standard_input() -> list[str]:
    """Results go with lines by their number, so a blank line is neither skipped nor given a result."""
    lines = standard_input().rstrip().split("\n")
    if blank := [number for number, line in enumerate(lines, 1) if not line.strip()]:
        raise ArgumentError(f"line {blank[0]} of standard input is blank; each line must be a text")
    return lines
