"""Putting any text into C source, where it must stay text."""

from __future__ import annotations

import re
import textwrap

_ESCAPES = {byte: f"\\{byte:03o}" for byte in range(256) if not 0x20 <= byte < 0x7F}
_ESCAPES |= {byte: f"\\{chr(byte)}" for byte in b'"\\?'}  # "?" could start a trigraph
_TEXT_OR_PREFIX = re.compile(r'"(?:\\.|[^"\\])*"|/\*.*?\*/|\b(kiln|KILN)(?=_)', re.DOTALL)


def string(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return '"' + "".join(_ESCAPES.get(byte) or chr(byte) for byte in data) + '"'


def comment(*paragraphs: str) -> str:
    """A paragraph keeps its indentation, and its further lines are indented more."""
    lines = []
    for paragraph in paragraphs:
        text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", paragraph.encode("unicode_escape").decode())
        indent = " " * (len(text) - len(text.lstrip()))
        lines += textwrap.wrap(text, 114, subsequent_indent=indent and indent + "    ") or [""]
    return "/* " + "\n * ".join(line + "." * line.endswith("\\") for line in lines).replace(" \n", "\n") + " */\n"


def named(code: str, name: str) -> str:
    """Gives generated code the prefix `name` in place of kiln. Its strings and comments stay as they are."""
    prefixes = {"kiln": name, "KILN": name.upper()}
    return _TEXT_OR_PREFIX.sub(lambda found: prefixes.get(found[1], found[0]), code)
