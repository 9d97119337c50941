"""Giving an object file's private functions names that a linker can see."""

from __future__ import annotations

import struct
from collections.abc import Mapping

_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_SYMBOL_TABLE, _GLOBAL_FUNCTION, _HIDDEN, _WEAK = 2, 0x12, 2, 0x20


def with_exports(elf: bytes, exports: Mapping[str, str]) -> bytes:
    """A 64-bit object that also has each key of `exports` as a name for the function that the value names.

    Its own global symbols become weak and hidden, as other objects of IREE's have the same ones.
    """
    (headers,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [_SECTION.unpack_from(elf, headers + number * _SECTION.size) for number in range(count)]
    table = next(number for number, section in enumerate(sections) if section[1] == _SYMBOL_TABLE)
    strings, first_global = sections[table][6:8]
    names, symbols = (bytearray(elf[sections[at][4] :][: sections[at][5]]) for at in (strings, table))
    places = {names[entry[0] : names.index(0, entry[0])].decode(): entry[3:] for entry in _SYMBOL.iter_unpack(symbols)}
    for at in range(first_global * _SYMBOL.size, len(symbols), _SYMBOL.size):
        if _SYMBOL.unpack_from(symbols, at)[3]:  # it is defined here
            symbols[at + 4 : at + 6] = _WEAK | symbols[at + 4] & 0xF, _HIDDEN
    for exported, own in exports.items():
        symbols += _SYMBOL.pack(len(names), _GLOBAL_FUNCTION, _HIDDEN, *places[own])
        names += exported.encode() + b"\0"
    result = bytearray(elf)
    for number, contents in ((table, symbols), (strings, names)):  # They have grown, so they move to the end.
        result += bytes(-len(result) % 8)
        struct.pack_into("<QQ", result, headers + number * _SECTION.size + 24, len(result), len(contents))
        result += contents
    return bytes(result)
