"""The command line's inputs and outputs: .npy, .npz and safetensors files."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from torchkiln.common.arrays import numpy_dtype
from torchkiln.common.files import replacing
from torchkiln.common.signature import Method, TensorSpec
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.files.tensor_files import read_tensors, write_tensors
from torchkiln.runtime_bridge.shapes import example_shapes
from torchkiln.runtime_bridge.tensors import describe_spec

_SUFFIXES = (".npy", ".npz", ".safetensors")
_LAST_KEY = re.compile(r"\['([^']+)'\]$|\.(\w+)$")


def _check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"{str(path)!r}: the name must end in one of {', '.join(_SUFFIXES)}")


def _read(path: Path) -> dict[str, np.ndarray] | list[np.ndarray]:
    """Arrays by name, or in order if the file gives them no names."""
    _check_suffix(path)
    if path.suffix.lower() == ".safetensors":
        return read_tensors(path)
    try:
        loaded = np.load(path, allow_pickle=False)
        named = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # NumPy, zipfile and zlib each have several ways to refuse a damaged file.
        raise ArgumentError(f"{str(path)!r} is not a whole NumPy file of numbers: {str(error)[:100]}") from None
    return list(named.values()) if list(named) == [f"arr_{index}" for index in range(len(named))] else named


def _full_names(names: Sequence[str]) -> dict[str, str]:
    """Lets `input_ids` stand for `input['input_ids']` or `batch.input_ids`, if only one input ends so."""
    endings = [match and (match[1] or match[2]) for match in map(_LAST_KEY.search, names)]
    return {
        short: name for short, name in zip(endings, names) if short and endings.count(short) == 1 and short not in names
    }


def read_batch(names: Sequence[str], path: Path, ignored: Collection[str] = ()) -> dict[str, np.ndarray]:
    """One file that holds an array for each of `names`."""
    content = _read(path)
    content = content if isinstance(content, list) else {key: content[key] for key in content if key not in ignored}
    if len(content) == len(names) and (isinstance(content, list) or len(names) == 1):
        return dict(zip(names, content if isinstance(content, list) else content.values()))
    if isinstance(content, list) or content.keys() != set(names):
        raise ArgumentError(f"{str(path)!r} must hold the arrays {', '.join(names)}, and no others")
    return {name: content[name] for name in names}


def read_inputs(method: Method, paths: Sequence[Path]) -> list[np.ndarray]:
    """Named arrays go to the inputs of those names, and the others fill the rest in order."""
    named: dict[str, np.ndarray] = {}
    unnamed: list[np.ndarray] = []
    names = [spec.name for spec in method.inputs]
    full_names = _full_names(names)
    for content in map(_read, paths):
        if isinstance(content, list):
            unnamed += content
            continue
        for key, array in content.items():
            if key not in method.ignored and named.setdefault(full_names.get(key, key), array) is not array:
                raise ArgumentError(f"{key!r} is in the input files twice")
    if len(names) == len(named) == 1 and not unnamed:
        return list(named.values())
    if named.keys() - set(names) or len(named) + len(unnamed) != len(names):
        wanted = ", ".join(f"{spec.name}: {describe_spec(spec)}" for spec in method.inputs)
        got = ", ".join([*map(repr, named), f"{len(unnamed)} unnamed arrays"])
        raise ArgumentError(f"{method.name} takes {len(names)} inputs ({wanted}), but the files hold {got}")
    return [named[name] if name in named else unnamed.pop(0) for name in names]


def made_up_inputs(method: Method, sizes: Mapping[str, int]) -> list[np.ndarray]:
    """Random floats; and ones for integers and masks, which are valid as most indices and divisors."""
    random = np.random.default_rng(0)
    return [
        np.asarray(random.standard_normal(shape) if "float" in spec.dtype else np.ones(shape), numpy_dtype(spec.dtype))
        for spec, shape in zip(method.inputs, example_shapes(method, sizes), strict=True)
    ]


def check_output(path: Path, specs: Sequence[TensorSpec]) -> None:
    _check_suffix(path)
    if path.suffix.lower() == ".npy" and len(specs) != 1:
        raise ArgumentError(f"there are {len(specs)} results, and an .npy file holds one; use .npz or .safetensors")
    for spec in specs:
        if path.suffix.lower() != ".safetensors" and spec.dtype not in np.sctypeDict.keys() - {"bfloat16"}:
            raise ArgumentError(f"{spec.name} is {spec.dtype}, which NumPy's files cannot hold; use .safetensors")


def write_outputs(path: Path, results: Mapping[str, np.ndarray]) -> None:
    if path.suffix.lower() == ".safetensors":
        write_tensors(path, results)
        return
    with replacing(path) as scratch, open(scratch, "wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(results.values())))
        else:
            np.savez(file, **results)  # type: ignore[arg-type]
