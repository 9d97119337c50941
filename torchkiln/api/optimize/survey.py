"""Hashes all that a trace of a model can depend on, without tracing it: weights, attributes and code.

The user's code counts by its bytecode, with the globals, closures and modules that it names. An installed library
counts by its release, by the files in use, and by whatever code of the user's has been patched or registered into it.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copyreg
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import io
import logging
import os
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchkiln.api import fingerprint
from torchkiln.api.optimize.replacement import Replacement
from torchkiln.api.optimize.watch import Watch
from torchkiln.common.arrays import to_numpy
from torchkiln.frontend.torch_internals import OpOverload

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device, torch.layout)

_INERT = (logging.Logger, io.IOBase, contextvars.ContextVar, type(threading.Lock()), type(threading.RLock()))
_PACKAGE_FOLDERS = (*site.getsitepackages(), site.getusersitepackages())
_LIBRARY_FOLDERS = (*_PACKAGE_FOLDERS, sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))


@functools.cache
def _is_library_file(path: str) -> bool:
    folders = tuple(folder + os.sep for folder in _LIBRARY_FOLDERS)
    return path.startswith(("<frozen", *folders)) or f"{os.sep}site-packages{os.sep}" in path


def _is_users(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        path = value.__code__.co_filename
        if not path.startswith("<") or not value.__module__:
            return not _is_library_file(path)
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(name)
    # An extension's submodule has no file, but its package does.
    for each in (module, sys.modules.get(str(name).partition(".")[0])):
        if isinstance(file := getattr(each, "__dict__", {}).get("__file__"), str) and os.path.isabs(file):
            return not _is_library_file(file)
    return name not in sys.builtin_module_names


@functools.cache
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path.endswith(".py") and os.path.isfile(path) else ""


@functools.cache
def _installation() -> str:
    records = (path for folder in _PACKAGE_FOLDERS for path in Path(folder).glob("*.dist-info/RECORD"))
    return repr((sys.version, torch.__version__, sorted((path.parent.name, path.stat().st_mtime) for path in records)))


def _users_code_in(value: Any, depth: int) -> Iterator[Any]:
    """Looks through tables and registries, with no call that could make a lazy one import."""
    kind = type(value)
    if issubclass(kind, staticmethod | classmethod | types.MethodType):
        yield from _users_code_in(value.__func__, depth)
    elif issubclass(kind, functools.partial):
        yield from [value] if any(_users_code_in(value.func, 0)) else []
    elif issubclass(kind, types.FunctionType | type):
        yield from [value] if _is_users(value) else []
    elif depth and issubclass(kind, dict | list):
        for item in list(dict.values(value) if isinstance(value, dict) else value):
            yield from _users_code_in(item, depth - 1)
    elif depth and issubclass(kind, collections.abc.MutableMapping):
        for table in (*getattr(value, "__dict__", {}).values(), *vars(kind).values()):
            yield from _users_code_in(table, 1) if type(table) is dict else ()


def _is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and value.is_cpu


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


def _cell_contents(cells: Iterable[types.CellType]) -> Iterator[Any]:
    for cell in cells:
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


class Survey:
    """`obstacle` names something that cannot be hashed. If there is one, `digest` does not identify the model."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.places: collections.Counter[int] = collections.Counter()  # by the address of a tensor's storage
        self.obstacle: str | None = None
        self._words = [_installation()]
        self._arrays: dict[str, np.ndarray] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # holds on to each, so that no id is used again
        self._scanned: set[str] = set()
        self._containers: list[Any] = []
        self._probes: list[Callable[[], Iterable[Any]]] = []
        self._pending = collections.deque(roots)
        self._code: list[Any] = []
        self._in_code = False
        while self._pending or self._code:
            if not self._pending:
                self._in_code, self._pending, self._code = True, collections.deque(self._code), []
            self._visit(self._pending.popleft())
        self.digest = fingerprint.cache_key(repr(self._words).encode(errors="replace"), self._arrays, None)

    def watch(self) -> Watch:
        return Watch(self._containers, self.tensors, self._probes)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if _is_plain_tensor(value):
            self.places[value.untyped_storage().data_ptr()] += 1
        if kind in ATOMS:
            self._words.append(repr(value))
        elif isinstance(value, Replacement):
            self._pending.appendleft(value.__wrapped__)
        elif kind in (tuple, frozenset):
            self._expand(kind.__name__, value if kind is tuple else sorted(value, key=repr))
        elif isinstance(value, type | types.FunctionType | types.ModuleType) and not self._in_code:
            self._words.append("code")
            self._code.append(value)
        elif id(value) in self._seen:
            self._words.append(f"#{self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._visit_new(value, kind)

    def _expand(self, word: str, children: Iterable[Any]) -> None:
        children = list(children)
        self._words.append(f"{word}/{len(children)}")
        self._pending += children

    def _visit_new(self, value: Any, kind: type) -> None:
        if kind in (dict, collections.OrderedDict, list, set):
            self._container(value)
        elif isinstance(value, torch.Tensor):
            self._tensor(value)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._array(np.ascontiguousarray(value), f"array{value.shape}")
        elif isinstance(value, torch.nn.Module):
            self._expand("module", (kind, vars(value)))
        elif kind.__module__ == OpOverload.__module__:
            self.obstacle = "it calls an operator through torch.ops"
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.ModuleType):
            names = sorted(name for name in vars(value) if not name.startswith("__")) if _is_users(value) else []
            self._module(value, names)
        elif isinstance(value, types.MethodType):
            self._expand("method", (value.__func__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            self._expand(kind.__name__, [value.__func__])
        elif isinstance(value, property):
            self._expand("property", [value.fget])
        elif isinstance(value, functools.cached_property):
            self._expand("property", [value.func])
        elif isinstance(value, enum.Enum):
            self._expand(value.name, (kind, value.value))
        elif isinstance(value, _INERT) or kind.__name__ == "GenerationConfig":  # which no layer reads
            self._words.append(kind.__name__)
        elif inspect.isbuiltin(value) or kind.__name__.endswith("_descriptor"):
            owner = getattr(value, "__self__", None)
            self._expand(value.__qualname__, [] if isinstance(owner, types.ModuleType) else [owner])
        else:
            self._object(value, kind)

    def _container(self, value: Any) -> None:
        if self._in_code:
            self._probes.append(value.values if isinstance(value, dict) else value.__iter__)
        else:
            self._containers.append(value)
        items = value.items() if isinstance(value, dict) else sorted(value, key=repr) if type(value) is set else value
        self._expand(type(value).__name__, items)

    def _array(self, array: np.ndarray, word: str) -> None:
        self._words.append(f"{word} {array.dtype}")
        self._arrays[str(len(self._arrays))] = array

    def _tensor(self, tensor: torch.Tensor) -> None:
        if hasattr(tensor, "__tensor_flatten__"):  # such as a quantized weight
            names, context = tensor.__tensor_flatten__()
            self._expand(str(tensor.shape), (type(tensor), context, *(getattr(tensor, name) for name in names)))
        elif _is_plain_tensor(tensor):
            self.tensors.append(tensor)
            self._array(to_numpy(tensor.detach().contiguous()), f"{type(tensor).__name__}{tensor.shape}")
        else:
            self.obstacle = f"it holds a {type(tensor).__name__} with layout {tensor.layout} on {tensor.device}"

    def _object(self, value: Any, kind: type) -> None:
        try:
            reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
        except Exception:  # Each class refuses in its own way.
            self.obstacle = f"it holds a {kind.__name__}, which cannot be hashed"
            reduced = str(id(value))
        parts = [reduced] if isinstance(reduced, str) else reduced
        parts = [tuple(part) if isinstance(part, Iterator) else part for part in parts]
        self._expand("object", (kind, getattr(value, "__dict__", None), *parts))

    def _class(self, cls: type) -> None:
        members = {
            name: member
            for name, member in vars(cls).items()
            # What __init__ did is in the attributes.
            if name not in ("__init__", "_abc_impl") and (inspect.isfunction(member) or not name.startswith("__"))
        }
        if _is_users(cls):
            self._probes.append(lambda: map(vars(cls).get, members))
        else:
            self._scan(cls.__module__)
            members = {name: x for name, x in members.items() if type(x) in ATOMS or any(_users_code_in(x, 0))}
        self._expand(f"{cls.__module__}.{cls.__qualname__}", (*cls.__bases__, *members.items()))

    def _scan(self, name: str | None) -> None:
        """A library's module, and one step further the modules that it uses, such as torch.nn.functional."""
        namespace = getattr(sys.modules.get(name or ""), "__dict__", {})
        used = [vars(value) for value in list(namespace.values()) if type(value) is types.ModuleType]
        is_package = "__path__" in namespace  # Its members depend on what has been imported so far.
        for each in (namespace, *([] if is_package else used)):
            title = each.get("__name__", "")
            if title not in self._scanned and title.partition(".")[0] not in sys.stdlib_module_names:
                self._scanned.add(title)
                found = [(key, code) for key, value in list(each.items()) for code in _users_code_in(value, 2)]
                self._expand(_file_digest(each.get("__file__") or ""), found)

    def _module(self, module: types.ModuleType, names: Iterable[str]) -> None:
        """Follows `names` in a module, and in the modules that they lead to."""
        pending, visited = [module], set()
        while pending:
            if (module := pending.pop()) in visited:
                continue
            visited.add(module)
            namespace = vars(module)
            found = [name for name in names if name in namespace]
            inner = [name for name in found if type(namespace[name]) is types.ModuleType]
            pending += [namespace[name] for name in inner]
            found = [name for name in found if name not in inner]
            if _is_users(module):
                self._probes.append(functools.partial(map, namespace.get, found))
            else:
                self._scan(module.__name__)
            self._expand(module.__name__, [(name, namespace[name]) for name in found])

    def _function(self, function: types.FunctionType) -> None:
        cells = function.__closure__ or ()
        enclosed = list(_cell_contents(cells))
        word = f"{function.__module__}.{function.__qualname__}:{function.__code__.co_firstlineno}"
        self._expand(word, (*enclosed, function.__defaults__, function.__kwdefaults__))
        if not _is_users(function):
            self._scan(function.__module__)
            self._expand("environment", [os.environ] if function is os.getenv else [])
            return
        codes = list(_nested_code(function.__code__))
        for code in codes:
            constants = tuple(each for each in code.co_consts if not isinstance(each, types.CodeType))
            self._expand("bytecode", (code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants))
        attributes = sorted({name for code in codes for name in code.co_names})
        instructions = [each for code in codes for each in dis.get_instructions(code)]
        namespace = function.__globals__
        names = sorted({each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        self._probes.append(lambda: (*map(namespace.get, names), *_cell_contents(cells), function.__code__))
        self._expand("attributes", vars(function).items())
        for value in (*map(namespace.get, names), *_imported_inside(function, instructions)):
            if isinstance(value, types.ModuleType):
                self._module(value, attributes)
            else:
                self._pending.append(value)


def _imported_inside(function: types.FunctionType, instructions: list[dis.Instruction]) -> Iterator[types.ModuleType]:
    """The user's modules that a function imports as it runs."""
    for level, members, load in zip(instructions, instructions[1:], instructions[2:]):
        if load.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError, ValueError, TypeError):
                spec = None if level.argval else importlib.util.find_spec(load.argval.partition(".")[0])
                if level.argval or (spec and not _is_library_file(spec.origin or "")):
                    yield __import__(load.argval, function.__globals__, None, members.argval, level.argval)
