"""Objects of a model's own classes that stand in for its modules, and share their attributes.

Compiled methods run on the model's own modules, to which its hooks and closures refer. Parameters, buffers and hooks
lie in tables that both hold. Any other attribute or child that is set on one is copied to the other around each call.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from torchkiln.api.optimize.quantized import QuantizedTwin
from torchkiln.frontend.dynamo_internals import WEIGHT_TABLES
from torchkiln.frontend.torch_internals import dict_version
from torchkiln.frontend.versions import Versions

_CHILDREN = "_modules"
_PAIR = "_torchkiln_pair"
_MISSING: Any = object()

# Gives what a stand-in holds in place of methods, by name. Each has the method that it has `overridden`, or None.
Equip = Callable[["Pair"], dict[str, Any]]


class Pair:
    """A module and its stand-in. That of a narrow layer has the class and the weights of the float layer, `wide`."""

    def __init__(self, family: Family, original: Module, wide: Module | None) -> None:
        self.family, self.original, self._is_narrow = family, original, wide is not None
        self.stand_in: Module = object.__new__(type(original if wide is None else wide))
        self._class = type(original)
        self._methods = family.equip(self)
        # What each held when they last agreed.
        self._theirs = dict(vars(original))
        self._ours = self._theirs | self._methods | {_CHILDREN: {}, _PAIR: self}
        self._ours |= {name: vars(wide)[name] for name in WEIGHT_TABLES} if self._is_narrow else {}
        self._children: list[tuple[str, Any]] = []
        vars(self.stand_in).update(self._ours)

    def tables(self) -> list[dict[str, Any]]:
        ours, theirs = vars(self.stand_in), vars(self.original)
        return [ours, theirs, ours[_CHILDREN], theirs[_CHILDREN]]

    def reconcile(self) -> None:
        """Where both have changed, the stand-in's value holds."""
        ours, theirs = vars(self.stand_in), vars(self.original)
        for name in {*ours, *theirs, *self._theirs} - {_CHILDREN, _PAIR, *(WEIGHT_TABLES if self._is_narrow else ())}:
            if (value := ours.get(name, _MISSING)) is not self._ours.get(name, _MISSING):
                method = self._methods.get(name)
                if method is not None and (value is method or value is _MISSING):  # A patch has been taken off.
                    self._agree(name, method, method.overridden or _MISSING)
                else:
                    self._agree(name, value, value)
            elif (value := theirs.get(name, _MISSING)) is not self._theirs.get(name, _MISSING):
                if name in self._methods:
                    self._methods[name] = self.family.equip(self)[name]
                self._agree(name, self._methods.get(name, value), value)
        self._reconcile_children(ours[_CHILDREN], theirs[_CHILDREN])
        if self._is_narrow:
            return
        if type(self.stand_in) is not self._class:  # as a parametrization makes it
            self.original.__class__ = type(self.stand_in)
        self.stand_in.__class__ = self._class = type(self.original)

    def _agree(self, name: str, ours: Any, theirs: Any) -> None:
        tables = vars(self.stand_in), self._ours, vars(self.original), self._theirs
        for table, value in zip(tables, (ours, ours, theirs, theirs)):
            if value is _MISSING:
                table.pop(name, None)
            else:
                table[name] = value

    def _reconcile_children(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        if not _holds(ours, self._children):
            _refill(theirs, [(name, self.family.original_of(child)) for name, child in ours.items()])
        # A parametrization is called whenever its weight is read.
        self._children = [
            (name, child if child is None or name == "parametrizations" else self.family.stand_in_for(child))
            for name, child in theirs.items()
        ]
        _refill(ours, self._children)


def _holds(table: dict[str, Any], items: list[tuple[str, Any]]) -> bool:
    return [(name, id(value)) for name, value in table.items()] == [(name, id(value)) for name, value in items]


def _refill(table: dict[str, Any], items: list[tuple[str, Any]]) -> None:
    if not _holds(table, items):
        table.clear()
        table.update(items)


def pair_of(module: Any) -> Pair | None:
    """None unless `module` is a stand-in."""
    pair = getattr(module, "__dict__", {}).get(_PAIR)
    return pair if pair is not None and pair.stand_in is module else None


class Family:
    """The stand-ins of one model: for itself, and for each of its modules that has weights."""

    def __init__(self, equip: Equip, twin: QuantizedTwin | None) -> None:
        self.equip, self.twin = equip, twin
        self._pairs: list[Pair] = []
        self._forget_state()

    def _forget_state(self) -> None:
        self._lock = threading.RLock()
        self._by_original: dict[int, Pair] = {}
        self._seen: Versions | None = None  # of the pairs' tables and modules, when all last agreed
        self._versions: dict[int, int] = {}  # of each of those tables, by its id

    def __getstate__(self) -> dict[str, Any]:
        return {"equip": self.equip, "twin": self.twin, "_pairs": self._pairs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_state()

    def stand_in_for(self, module: Module) -> Module:
        if id(module) not in self._by_original:
            if self._pairs and not _needs_stand_in(module):
                return module
            wide = next((wide for _, narrow, wide in self.twin.narrow if narrow is module), None) if self.twin else None
            self._pairs.append(pair := Pair(self, module, wide))
            self._by_original[id(module)] = pair
            pair.reconcile()
        return self._by_original[id(module)].stand_in

    def original_of(self, module: Any) -> Any:
        pair = pair_of(module)
        return pair.original if pair is not None and pair.family is self else module

    def reconcile(self) -> None:
        """Makes each module and its stand-in agree."""
        if self._seen and self._seen.still_hold():
            return
        with self._lock:
            self._by_original = {id(pair.original): pair for pair in self._pairs}
            for pair in list(self._pairs):
                is_unchanged = all(self._versions.get(id(table)) == dict_version(table) for table in pair.tables())
                if not is_unchanged or type(pair.stand_in) is not type(pair.original):
                    pair.reconcile()
            tables = [table for pair in self._pairs for table in pair.tables()]
            modules = [module for pair in self._pairs for module in (pair.stand_in, pair.original)]
            self._seen, self._versions = Versions(tables, modules), {id(each): dict_version(each) for each in tables}


def _needs_stand_in(module: Module) -> bool:
    has_weights = next(itertools.chain(module.parameters(), module.buffers()), None) is not None
    return has_weights and pair_of(module) is None and not isinstance(module, ScriptModule)
