"""Notices a change to any of thousands of dicts, or to an object's class, in microseconds.

Each call of an optimized model asks that, with cold caches. So NumPy gathers the words in which CPython keeps a dict's
version and an object's type, where a loop in Python would take half a millisecond.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchkiln.frontend.torch_internals import dict_version

_WORD = 8  # bytes
_TYPE, _VERSION = 1, 3  # the words of an object, and of a dict, that hold these
_HAS_THAT_LAYOUT = sys.version_info < (3, 14) and not getattr(sys, "abiflags", "")  # as a debug build has
_MEMORY = np.frombuffer(memoryview((ctypes.c_char * 2**60).from_address(_WORD)), np.uint64)  # from its second word on


class Versions:
    """Of `tables`, and the classes of `objects`, at one time. It keeps them alive."""

    def __init__(self, tables: Iterable[dict[Any, Any]] = (), objects: Iterable[Any] = ()) -> None:
        self._tables, self._objects = ({id(each): each for each in group} for group in (tables, objects))
        self._classes = set(map(type, self._objects.values()))  # so that no other class gets such an address
        groups = (self._tables, _VERSION), (self._objects, _TYPE)
        self._places = np.array([at // _WORD + word - 1 for group, word in groups for at in group], np.intp)
        self._seen = self.now()

    def now(self) -> Any:
        if _HAS_THAT_LAYOUT:
            return _MEMORY.take(self._places).tobytes()
        return list(map(dict_version, self._tables.values())), list(map(type, self._objects.values()))

    def still_hold(self) -> bool:
        return self.now() == self._seen
