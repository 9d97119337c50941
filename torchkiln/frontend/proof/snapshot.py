"""Everything that a model can reach from Python, by name: what a call has changed, and how to put it back."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchkiln.frontend import torch_internals
from torchkiln.frontend.tracing.locations import is_own_file
from torchkiln.frontend.versions import Versions

# A library's objects are followed this far, which reaches the layers of a cache but not all that a logger knows.
_LIBRARY_DEPTH = 3
_LARGEST_TABLE = 4096  # Larger ones are data, such as a vocabulary. They are restored, but not searched.
# Steps from a module within which all is searched. Beyond them, globals could lead to a whole program's objects.
_NEAR, _MOST_FAR_PLACES = 4, 2000
_LARGEST_ARRAY = 1 << 20
_SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = (dict, collections.OrderedDict, set, list)
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_PLAIN_RECORDS = ("types", "argparse", "collections")  # of the standard library, whose other objects hold no model
_MACHINERY = ("torch.fx", "torch._", "torch.export", "torch.distributed", "numpy", "sympy")
_ABSENT = object()


@dataclass(eq=False)
class _Table:
    """A container, or with `names` some entries of a dict or attributes of an object."""

    owner: Any
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.saved = self.read()

    def read(self) -> dict[Any, Any]:
        owner = self.owner
        if self.names is None and not isinstance(owner, type):
            return dict(dict.items(owner) if isinstance(owner, dict) else enumerate(owner))
        if isinstance(owner, type):
            return {name: value for name, value in vars(owner).items() if not name.startswith(("_abc_", "__ann"))}
        found = {name: _attribute(owner, name) for name in self.names or ()}
        return {name: value for name, value in found.items() if value is not _ABSENT}

    def is_changed(self) -> bool:
        if type(self.owner) in _CONTAINERS and self.names is None and not self.saved:
            return bool(self.owner)
        now = self.read()
        return now.keys() != self.saved.keys() or not all(map(operator.is_, now.values(), map(self.saved.get, now)))

    def write(self, key: Any, value: Any) -> None:
        """Goes round the owner's own rules, as a frozen dataclass has."""
        owner, is_absent = self.owner, value is _ABSENT
        if isinstance(owner, (dict, *_SEQUENCES)):
            kind: Any = next(k for k in (collections.OrderedDict, dict, *_SEQUENCES) if isinstance(owner, k))
            kind.__delitem__(owner, key) if is_absent else kind.__setitem__(owner, key, value)
        else:
            kind = type if isinstance(owner, type) else object
            kind.__delattr__(owner, key) if is_absent else kind.__setattr__(owner, key, value)

    def restore(self) -> None:
        if not self.is_changed():
            return
        if isinstance(self.owner, set | list | collections.deque):
            self.owner.clear()
            (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(self.saved.values())
            return
        now = self.read()
        for key in [*self.saved, *now.keys() - self.saved.keys()]:
            if now.get(key, _ABSENT) is not self.saved.get(key, _ABSENT):
                self.write(key, self.saved.get(key, _ABSENT))


def _attribute(owner: Any, name: str) -> Any:
    try:
        return owner.get(name, _ABSENT) if isinstance(owner, dict) else object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # an empty slot or cell
        return _ABSENT


@dataclass(eq=False)
class Place:
    """Where a value is kept, such as `encoder.carried[0]`."""

    name: str
    value: Any
    table: _Table | None = None
    key: Any = None
    parent: Place | None = None
    is_searched: bool = False  # whether what it holds has places of its own

    def get(self) -> Any:
        assert self.table and self.parent
        return self.parent.get()[self.key] if isinstance(self.table.owner, tuple) else self.table.read()[self.key]

    def put(self, value: Any) -> None:
        assert self.table and self.parent
        if not isinstance(self.table.owner, tuple):
            self.table.write(self.key, value)
            return
        old = self.parent.get()
        items = [value if index == self.key else item for index, item in enumerate(old)]
        self.parent.put(type(old)(*items) if hasattr(old, "_make") else type(old)(items))


class Snapshot:
    """Follows attributes, containers, closures, and the globals and class attributes of the user's own code."""

    def __init__(self, *roots: Any) -> None:
        self.places: dict[str, Place] = {}
        self._tables: list[_Table] = []
        self._by_owner: dict[int, _Table] = {}
        self._arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._repeats: collections.Counter[str] = collections.Counter()
        seen: set[int] = set()
        far_places = 0
        for root in roots:
            pending: collections.deque[tuple[Place, int, Any, int]] = collections.deque([(Place("", root), 0, (), 0)])
            while pending:
                place, depth, names, steps = pending.popleft()
                # A tuple cannot change, so each place that holds it has its own items.
                if id(place.value) in seen and not isinstance(place.value, tuple):
                    continue
                steps, known = 0 if issubclass(type(place.value), torch.nn.Module) else steps, len(self.places)
                if steps <= _NEAR or far_places < _MOST_FAR_PLACES:
                    seen.add(id(place.value))
                    with contextlib.suppress(Exception):  # Any object may object to being looked at, as proxies do.
                        pending.extend((*found, steps + 1) for found in self._search(place, depth, names))
                    far_places += len(self.places) - known if steps > _NEAR else 0

    def _search(self, place: Place, depth: int, names: Sequence[str]) -> Iterator[tuple[Place, int, Any]]:
        value = place.value
        if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
            self._arrays[place.name] = value, value.copy()
        if isinstance(value, torch.nn.Module) or _is_own(value):
            depth = 0
        elif not isinstance(value, (dict, set, *_SEQUENCES)):
            depth += 1
        if depth > _LIBRARY_DEPTH:
            return
        names = _names_in(value.__code__) if inspect.isfunction(value) else names
        for table, label in _tables_of(value, place.name, names):
            self._watch(place, table)
            is_searched = len(table.saved) <= _LARGEST_TABLE and not isinstance(table.owner, set)
            entries: dict[Any, Any] = table.saved if is_searched else {"size": len(table.saved)}
            for key, item in entries.items():
                kind: Any = type(item)
                if _is_proxy(kind) or (isinstance(value, torch.nn.Module) and key in torch_internals.MEMBER_TABLES):
                    continue
                name = label(key).removeprefix(".")
                if name in self.places:
                    self._repeats[name] += 1
                    name += f"'{self._repeats[name]}"
                self.places[name] = Place(name, item, table if is_searched else None, key, place)
                if kind in _CONTAINERS and not item:  # as most tables of hooks are
                    if id(item) not in self._by_owner:
                        self._watch(self.places[name], _Table(item))
                elif not isinstance(item, (torch.Tensor, *_PLAIN)):
                    yield self.places[name], depth, names
        for related in _related(value):
            yield Place(place.name, related), depth, names

    def _watch(self, place: Place, table: _Table) -> None:
        place.is_searched = True
        self._tables.append(table)
        self._by_owner[id(table.owner)] = table

    def still_holds(self) -> bool:
        """Whether a new one would show the same."""
        are_arrays_same = all(array.tobytes() == copy.tobytes() for array, copy in self._arrays.values())
        return are_arrays_same and not any(table.is_changed() for table in self._tables)

    def change_detector(self) -> Callable[[], Any]:
        """A function whose results are equal if nothing has changed between them. It is far quicker than snapshots."""
        versions = Versions(table.owner for table in self._tables if isinstance(table.owner, dict))
        others = [table for table in self._tables if not isinstance(table.owner, dict | tuple)]
        filled = [table for table in others if table.saved or type(table.owner) not in _CONTAINERS]
        empty = [table.owner for table in others if not table.saved and type(table.owner) in _CONTAINERS]
        arrays = self._arrays.values()
        seen: list[Any] = []  # so that no id is used twice

        def detect() -> Any:
            seen.append(now := [*(table.read().values() for table in filled), *map(list, filter(None, empty))])
            return versions.now(), [list(map(id, each)) for each in now], [array.tobytes() for array, _ in arrays]

        return detect

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: place.value for name, place in self.places.items() if isinstance(place.value, torch.Tensor)}

    def value_then(self, name: str) -> Any:
        """A list is given with the items that it had."""
        value = self.places[name].value
        if type(value) not in (list, collections.deque) or not self.places[name].is_searched:
            return value
        items = value.copy()
        items.clear()
        items.extend(self._by_owner[id(value)].saved.values())
        return items

    def changes(self, later: Snapshot) -> list[str]:
        """The names that have another value in `later`, or are in only one of the two."""
        names = [name for name in self.places | later.places if _differs(self.places.get(name), later.places.get(name))]
        arrays = [name for name in self._arrays if name in later._arrays and name not in names]
        return names + [name for name in arrays if self._arrays[name][1].tobytes() != later._arrays[name][1].tobytes()]

    def restore(self) -> None:
        for table in self._tables:
            table.restore()
        for array, copy in self._arrays.values():
            if array.tobytes() != copy.tobytes():
                array[...] = copy

    def is_changed_at(self, name: str, later: Snapshot) -> bool:
        """Whether the change that `later` shows has been made by now."""
        if name in self._arrays and self._arrays[name][0].tobytes() != self._arrays[name][1].tobytes():
            return True
        place: Place | None = self.places.get(name) or later.places[name]
        if place and (items := self._by_owner.get(id(place.value))) and items.is_changed():
            return True
        while place is not None:
            table = place.table and self._by_owner.get(id(place.table.owner))
            if table and table.read().get(place.key, _ABSENT) is not table.saved.get(place.key, _ABSENT):
                return True
            place = place.parent
        return False


@functools.lru_cache(maxsize=1024)
def _is_proxy(kind: Any) -> bool:
    """Even `isinstance` runs the code of such an object."""
    return kind in weakref.ProxyTypes or any("__class__" in vars(cls) for cls in kind.__mro__[:-1])


def _differs(before: Place | None, after: Place | None) -> bool:
    if before is None or after is None:
        return True
    old, new = before.value, after.value
    if old is new or type(old) is not type(new):
        return old is not new
    return bool(old != new) if isinstance(old, _PLAIN) else not (before.is_searched and after.is_searched)


def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names_in(each))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


@functools.lru_cache(maxsize=1024)
def _is_own_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_own_file(file) if file else name.partition(".")[0] not in {*sys.stdlib_module_names, "torch", "numpy"}


def _is_own(value: Any) -> bool:
    if inspect.isfunction(value):
        return is_own_file(value.__code__.co_filename)
    if inspect.ismodule(value):
        return _is_own_module(value.__name__)
    return _is_own_module(str((value if isinstance(value, type) else type(value)).__module__))


def _tables_of(value: Any, name: str, names: Sequence[str]) -> Iterator[tuple[_Table, Any]]:
    """Each with the function that names its entries."""

    def as_attribute(key: Any) -> str:
        return f"{name}.{key}"

    def as_item(key: Any) -> str:
        return f"{name}[{key!r}]" if isinstance(key, (tuple, *_PLAIN)) else f"{name}[<{type(key).__name__}>]"

    if inspect.isfunction(value):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            yield _Table(cell, ["cell_contents"]), lambda _, variable=variable: variable
        if _is_own(value):
            yield _Table(value.__globals__, names), str
            yield _Table(vars(value)), lambda key: f"{value.__name__}.{key}"
    elif inspect.ismodule(value) or isinstance(value, type):
        if _is_own(value):
            table = _Table(value) if isinstance(value, type) else _Table(vars(value), names)
            yield table, lambda key: f"{value.__name__}.{key}"
    else:
        if isinstance(value, (dict, set, *_SEQUENCES)):
            yield _Table(value), as_item
        module = str(type(value).__module__)
        is_standard = module.partition(".")[0] in sys.stdlib_module_names and module not in _PLAIN_RECORDS
        if isinstance(value, torch.nn.Module):
            yield from ((_Table(vars(value)[table]), as_attribute) for table in torch_internals.MEMBER_TABLES)
        elif is_standard or module.startswith(_MACHINERY) or isinstance(value, dict) and not _is_own(value):
            return
        if isinstance(
            attributes := _attribute(value, "__dict__") if not isinstance(value, dict) else vars(value), dict
        ):
            yield _Table(attributes), as_attribute
        declared = (key for cls in type(value).__mro__ if "__slots__" in vars(cls) for key in vars(cls))
        if slots := [key for key in declared if inspect.ismemberdescriptor(inspect.getattr_static(type(value), key))]:
            yield _Table(value, slots), as_attribute


def _related(value: Any) -> Sequence[Any]:
    """What a value keeps in places that cannot be assigned."""
    if inspect.isfunction(value):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return [default for default in defaults if isinstance(default, list | dict)]
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, value.keywords
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    classes = value.__mro__[1:] if isinstance(value, type) else type(value).__mro__
    return [cls for cls in classes if _is_own(cls)]
