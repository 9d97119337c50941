"""Objects of a model's own classes that stand in for its modules, and share their attributes.

Compiled methods run on the model's own modules, to which its hooks and closures refer. Parameters, buffers, hooks and
children lie in tables that both hold. Any other attribute that is set on one is copied to the other around each call.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from torchkiln.frontend.dynamo_internals import dict_version

_CHILDREN = "_modules"
_MISSING: Any = object()

# Gives what a new stand-in holds in place of methods, by name.
Equip = Callable[["Pair"], dict[str, Any]]


class Pair:
    """A module and its stand-in."""

    def __init__(self, family: Family, original: Module) -> None:
        self.family, self.original = family, original
        self.stand_in: Module = object.__new__(type(original))
        self._class = type(original)
        self._agreed = dict(vars(original))  # the original's attributes when both last agreed
        self._own = {_CHILDREN: _Children(self)} | family.equip(self)  # what the stand-in holds in their place
        self._shown = dict(self._own)  # the same, or what the user has put over it
        vars(self.stand_in).update(self._agreed | self._own)

    def reconcile(self) -> None:
        """Where both have changed, the stand-in's value holds."""
        ours, theirs = vars(self.stand_in), vars(self.original)
        for name in dict.fromkeys([*ours, *theirs, *self._agreed]):
            agreed = self._agreed.get(name, _MISSING)
            if (value := ours.get(name, _MISSING)) is not self._shown.get(name, agreed):
                self._from_stand_in(name, value)
            elif (value := theirs.get(name, _MISSING)) is not agreed:
                self._from_original(name, value)
        if type(self.stand_in) is not self._class:  # as a parametrization makes it
            self.original.__class__ = type(self.stand_in)
        if type(self.original) is not type(self.stand_in):
            self.stand_in.__class__ = type(self.original)
        self._class = type(self.original)

    def _from_stand_in(self, name: str, value: Any) -> None:
        passed = value
        if name == _CHILDREN:
            passed = {key: self.family.original_of(child) for key, child in value.items()}
            value = vars(self.stand_in)[name] = self._own[name]
        elif name in self._own and (value is self._own[name] or value is _MISSING):  # A patch has been taken off.
            value = vars(self.stand_in)[name] = self._own[name]
            passed = value.overridden or _MISSING
        for table in (vars(self.original), self._agreed):
            _put(table, name, passed)
        if name in self._own:
            self._shown[name] = value

    def _from_original(self, name: str, value: Any) -> None:
        _put(self._agreed, name, value)
        if name not in self._own:
            _put(vars(self.stand_in), name, value)
        elif name != _CHILDREN:
            vars(self.stand_in)[name] = self._shown[name] = self._own[name] = self.family.equip(self)[name]


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        table.pop(name, None)
    else:
        table[name] = value


class _Children(MutableMapping[str, Any]):
    """The original's children, seen as their stand-ins."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    def _table(self) -> dict[str, Any]:
        return vars(self._pair.original)[_CHILDREN]

    def __getitem__(self, name: str) -> Any:
        child = self._table()[name]
        # A parametrization is called whenever its weight is read.
        return child if child is None or name == "parametrizations" else self._pair.family.stand_in_for(child)

    def __setitem__(self, name: str, child: Any) -> None:
        self._table()[name] = self._pair.family.original_of(child)

    def __delitem__(self, name: str) -> None:
        del self._table()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._table()

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())

    def copy(self) -> dict[str, Any]:
        return dict(self)


def pair_of(module: Any) -> Pair | None:
    """None unless `module` is a stand-in."""
    children = getattr(module, "__dict__", {}).get(_CHILDREN)
    return children._pair if isinstance(children, _Children) else None


class Family:
    """The stand-ins of one model. A module with weights gets one when it is first looked up."""

    def __init__(self, equip: Equip) -> None:
        self.equip = equip
        self._pairs: list[Pair] = []
        self._start()

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._by_original: dict[int, Pair] = {}
        self._modules: list[Module] = []
        self._tables: list[dict[str, Any]] = []
        self._state: tuple[list[int], list[type]] = [], []

    def __getstate__(self) -> dict[str, Any]:
        return {"equip": self.equip, "_pairs": self._pairs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _index(self) -> None:
        """Takes in new pairs. Those of a copy are not whole until all of it has been made."""
        for pair in self._pairs[len(self._by_original) :]:
            self._by_original[id(pair.original)] = pair
            self._modules += pair.original, pair.stand_in
            self._tables += vars(pair.original), vars(pair.stand_in)

    def stand_in_for(self, module: Module, always: bool = False) -> Module:
        if (pair := self._by_original.get(id(module))) is not None:
            return pair.stand_in
        if not always and not _needs_stand_in(module):
            return module
        with self._lock:
            self._index()
            if id(module) not in self._by_original:
                self._pairs.append(Pair(self, module))
                self._index()
        return self._by_original[id(module)].stand_in

    def original_of(self, module: Any) -> Any:
        pair = pair_of(module)
        return pair.original if pair is not None and pair.family is self else module

    def reconcile(self) -> None:
        """Makes each module and its stand-in agree. Where nothing has changed, that costs 0.1 µs for each."""
        if self._state == self._current_state() and self._tables:
            return
        with self._lock:
            self._index()
            before, now = (list(zip(*state)) for state in (self._state, self._current_state()))
            changed = (at // 2 for at, (old, new) in enumerate(itertools.zip_longest(before, now)) if old != new)
            for number in dict.fromkeys(changed):
                self._pairs[number].reconcile()
            self._state = self._current_state()

    def _current_state(self) -> tuple[list[int], list[type]]:
        return list(map(dict_version, self._tables)), list(map(type, self._modules))


def _needs_stand_in(module: Module) -> bool:
    has_weights = next(itertools.chain(module.parameters(), module.buffers()), None) is not None
    return has_weights and pair_of(module) is None and not isinstance(module, ScriptModule)
