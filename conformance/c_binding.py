"""Builds a saved C library, calls it through ctypes, and holds it against the artifact bit for bit."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchkiln
from torchkiln.common.arrays import numpy_dtype, to_numpy
from torchkiln.common.signature import Method
from torchkiln.runtime_bridge import trees

WARNINGS = ("-std=c11", "-Wall", "-Wextra", "-Werror")


class LibraryError(Exception):
    """The message that a C function returned."""


def sources(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.c"), *folder.glob("*.o")])


def run(*command: Any, **options: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0 and not done.stderr, f"{command[0]}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


class Library:
    """The shared library that is built from a folder."""

    def __init__(self, folder: Path, *flags: str) -> None:
        self.folder, self.name = folder, folder.name
        built = folder.with_suffix(".so")
        run("cc", *WARNINGS, *flags, "-shared", "-fPIC", *sources(folder), "-pthread", "-lm", "-o", built)
        self._shared = ctypes.CDLL(str(built))
        header = (folder / f"{self.name}.h").read_text()
        rank = int(re.findall(r"_MAX_RANK (\d+)", header)[0])
        names = re.findall(rf"{self.name.upper()}_(\w+)", re.findall(r"typedef enum {(.*?)}", header, re.DOTALL)[0])
        self.dtypes = [None, *(name.lower() for name in names)]
        fields = [("data", ctypes.c_void_p), ("dtype", ctypes.c_int), ("rank", ctypes.c_int)]
        self.tensor = type("Tensor", (ctypes.Structure,), {"_fields_": [*fields, ("shape", ctypes.c_int64 * rank)]})

    def call(self, function: str, *arguments: Any) -> None:
        entry = getattr(self._shared, f"{self.name}_{function}")
        entry.restype = None if function in ("close", "release") else ctypes.c_char_p
        if message := entry(*arguments):
            raise LibraryError(message.decode())

    def open(self, threads: int = 1, weights: Path | None = None) -> Model:
        handle = ctypes.c_void_p()
        self.call("open", os.fsencode(weights or self.folder / f"{self.name}.weights"), threads, ctypes.byref(handle))
        return Model(self, handle)


class Model:
    def __init__(self, library: Library, handle: ctypes.c_void_p) -> None:
        self.library, self.handle = library, handle

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.library.call("close", self.handle)

    def _lent(self, arrays: Sequence[np.ndarray]) -> Any:
        tensors = (self.library.tensor * len(arrays))()
        for tensor, array in zip(tensors, arrays):
            assert array.flags.c_contiguous
            tensor.data, tensor.rank = array.ctypes.data, array.ndim
            tensor.dtype, tensor.shape[: array.ndim] = self.library.dtypes.index(array.dtype.name), array.shape
        return tensors

    def _taken(self, tensor: Any) -> np.ndarray:
        array = np.empty(tensor.shape[: tensor.rank], numpy_dtype(self.library.dtypes[tensor.dtype]))
        ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
        self.library.call("release", ctypes.byref(tensor))
        return array

    def call(self, function: str, inputs: Sequence[np.ndarray], result_count: int = 1) -> list[np.ndarray]:
        results = (self.library.tensor * result_count)()
        self.library.call(function, self.handle, self._lent(inputs), results)
        return list(map(self._taken, results))

    def repeatable(self, function: str, inputs: Sequence[np.ndarray]) -> Callable[[], None]:
        """A call that releases its one result unread, for timing."""
        lent, result = self._lent(inputs), ctypes.byref(self.library.tensor())

        def call() -> None:
            self.library.call(function, self.handle, lent, result)
            self.library.call("release", result)

        return call

    def read_state(self, name: str) -> np.ndarray:
        result = self.library.tensor()
        self.library.call("read_state", self.handle, name.encode(), ctypes.byref(result))
        return self._taken(result)

    def write_state(self, name: str, value: np.ndarray) -> None:
        self.library.call("write_state", self.handle, name.encode(), self._lent([value]))

    def manual_seed(self, seed: int) -> None:
        self.library.call("manual_seed", self.handle, ctypes.c_uint64(seed))

    def save_checkpoint(self, path: Path) -> None:
        self.library.call("save_checkpoint", self.handle, os.fsencode(path))

    def load_checkpoint(self, path: Path) -> None:
        self.library.call("load_checkpoint", self.handle, os.fsencode(path))


def assert_same_bits(actual: Sequence[Any], expected: Sequence[Any], at: str) -> None:
    for place, (ours, theirs) in enumerate(zip(map(to_numpy, actual), map(to_numpy, expected), strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{at} {place}: {ours!r} for {theirs!r}"
        assert ours.tobytes() == theirs.tobytes(), f"{at} {place}: {ours!r} for {theirs!r}"


def _dense(method: Method, flat: Sequence[Any]) -> list[np.ndarray]:
    arrays = (to_numpy(value) if hasattr(value, "dtype") else value for value in flat)
    return [np.array(array, numpy_dtype(spec.dtype), order="C") for array, spec in zip(arrays, method.inputs)]


class Twins:
    """An export as an artifact, and as a library that is open at several thread counts. All get the same calls."""

    def __init__(self, exported: Any, folder: Path, threads: Sequence[int] = (1, 3), **options: Any) -> None:
        """`options` go to both compiles, but for `weights` to load, and an `artifact` that is already compiled."""
        weights, artifact = options.pop("weights", None), options.pop("artifact", None)
        self.module = torchkiln.load(artifact or exported.compile(cache=False, **options), threads=2, weights=weights)
        exported.save_library(folder, **options)
        self.library = Library(folder, f"-D{folder.name.upper()}_RT_GENERATED=")  # unoptimized, which is quicker
        self.models = [self.library.open(count) for count in threads]
        for each in (self.module, *self.models):
            each.manual_seed(7)

    def __enter__(self) -> Twins:
        return self

    def __exit__(self, *_: object) -> None:
        for model in self.models:
            model.__exit__()

    def check(self, name: str, *args: Any, **kwargs: Any) -> list[np.ndarray] | None:
        """Compares results, changed arguments and state. Returns the results, or None if all refuse the call."""
        method, function = self.module[name].signature, re.sub(r"\W", "_", name)
        flat = list(trees.flatten_arguments(method, args, kwargs))
        copies = [_dense(method, flat) for _ in self.models]
        for place in method.mutated_inputs:  # the caller's own stay as they are
            flat[place] = flat[place].detach().clone() if isinstance(flat[place], torch.Tensor) else flat[place].copy()
        try:
            expected = list(map(to_numpy, self.module[name].call_flat(flat)))
        except (torchkiln.ArgumentError, torchkiln.ExecutionError):
            expected = None
        state = self.module.state_dict(everything=True)
        for model, inputs in zip(self.models, copies):
            try:
                results = model.call(function, inputs, len(method.outputs))
            except LibraryError as error:
                assert expected is None, f"{name}: only the library refuses the call: {error}"
            else:
                assert expected is not None, f"{name}: only the artifact refuses the call"
                assert_same_bits(results, expected, f"{name}: result")
            assert_same_bits(inputs, _dense(method, flat), f"{name}: argument")
            assert_same_bits(list(map(model.read_state, state)), list(state.values()), f"{name}: state")
        return expected
