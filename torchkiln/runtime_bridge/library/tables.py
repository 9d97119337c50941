"""The tables from which the C runtime knows a model. c/kiln_rt.h declares their types."""

from __future__ import annotations

import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torchkiln.common.arrays import numpy_dtype
from torchkiln.common.signature import SLOTS_PER_ACCESSOR, Method, TensorSpec
from torchkiln.runtime_bridge.files import safetensors
from torchkiln.runtime_bridge.library import interface
from torchkiln.runtime_bridge.library.c_text import string
from torchkiln.runtime_bridge.library.cpu_bits import needed_bits
from torchkiln.runtime_bridge.library.weights_file import WeightsFile
from torchkiln.runtime_bridge.library.worker import HostCode
from torchkiln.runtime_bridge.metadata import Metadata, Target
from torchkiln.runtime_bridge.tensors import ALIGNMENT, describe_spec

_BLANK_CHECKSUM = 10**9  # as many digits as any


@dataclass(frozen=True)
class CompiledTarget:
    target: Target
    prefix: str  # of its functions' names
    code: HostCode
    pieces: list[int]  # the number in the weights file of each that the code reads
    symbol: str | None  # which its object exports, if it has kernels


def _braces(*items: object) -> str:
    return "{" + ", ".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items) + "}"


def _array(type_: str, name: str, rows: Iterable[object]) -> str:
    """It ends in zeros, as C has no empty arrays."""
    return f"static const {type_} {name}[] = {{\n" + "".join(f"  {row},\n" for row in rows) + "  {0}\n};\n"


def _numbers(type_: str, name: str, numbers: Iterable[int]) -> str:
    return f"static const {type_} {name}[] = {_braces(*numbers, 0)};\n"


def _port(spec: TensorSpec, method: Method | None = None, is_changed: bool = False) -> str:
    limits = [limit for size in spec.shape for limit in interface.bounds(size, method)]
    name = f"{method.name}: {spec.name}" if method else spec.name
    expected = interface.described(spec, method)
    messages = [f"{name} has the wrong {part}: expected {expected}" for part in ("dtype", "shape")]
    overlap = f"{name} shares memory with another input, but the model changes it in place"
    return _braces(
        *_layout(spec),
        f"(const int64_t[]){_braces(*limits, 0)}",
        *map(string, [*messages, f"{name} has no data"]),
        string(overlap) if is_changed else "NULL",
    )


def _layout(spec: TensorSpec) -> tuple[str, int, int]:
    return f"KILN_{spec.dtype.upper()}", numpy_dtype(spec.dtype).itemsize, len(spec.shape)


def _size(spec: TensorSpec) -> int:
    return math.prod(map(int, spec.shape)) * numpy_dtype(spec.dtype).itemsize


def _compact(text: str) -> str:
    """A header of a safetensors file, as the runtime searches it."""
    return re.sub(r"(?<=[,:]) +", "", text)


def _as_stored(spec: TensorSpec) -> TensorSpec:
    """A dtype that safetensors lacks is stored as its bytes."""
    return spec if spec.dtype in safetensors.CODES else TensorSpec(spec.name, "uint8", (_size(spec),))


def _description(name: str, spec: TensorSpec) -> dict[str, dict[str, object]]:
    stored = _as_stored(spec)
    return {name: {"dtype": safetensors.CODES[stored.dtype], "shape": stored.shape}}


def _checksum_key(name: str) -> str:
    """The checksums are JSON within a string of JSON."""
    return json.dumps(json.dumps(name) + ": ")[1:-1]


def _entry(name: str, spec: TensorSpec) -> str:
    stored = _as_stored(spec)
    description = json.dumps(_description(name, spec))[1:-2] + ', "data_offsets": ['
    seed = zlib.crc32(f"{name}:{stored.dtype}{list(stored.shape)}".encode(errors="backslashreplace"))
    missing = f"the file has no tensor {name} of {describe_spec(spec)}"
    texts = map(string, (_compact(description), _compact(_checksum_key(name)), missing))
    return _braces(*texts, f"{seed}u", _size(spec))


def _checkpoint_header(specs: Sequence[TensorSpec]) -> str:
    checksums = json.dumps({spec.name: _BLANK_CHECKSUM for spec in specs})
    notes = {
        "format": "pt",
        safetensors.FORMAT_KEY: safetensors.FORMAT_VERSION,
        safetensors.CHECKSUMS_KEY: checksums,
    }
    header, offset = {"__metadata__": dict[str, object](notes)}, 0
    for spec in specs:
        header |= _description(spec.name, spec)
        header[spec.name]["data_offsets"] = [offset, offset := offset + _size(spec)]
    text = json.dumps(header)
    return text + " " * (-(len(text) + 8) % ALIGNMENT)


class Tables:
    def __init__(self, metadata: Metadata, weights: WeightsFile, external_pieces: Mapping[str, int]) -> None:
        self._metadata, self._weights, self._external_pieces = metadata, weights, external_pieces
        self._entry_points: dict[str, int] = {}  # every target has these functions, after the one that initializes

    def _entry_point(self, function: str) -> int:
        return self._entry_points.setdefault(function, len(self._entry_points) + 1)

    def _method(self, method: Method, function: str) -> str:
        ports = [_port(spec, method, place in method.mutated_inputs) for place, spec in enumerate(method.inputs)]
        ports += [_braces(*_layout(spec), *["NULL"] * 5) for spec in method.outputs]
        number = self._entry_point(method.name)
        described = _braces(number, len(method.inputs), len(method.outputs), f"ports{number}")
        return (
            f"{_array('Port', f'ports{number}', ports)}\n{interface.prototype(function)} {{\n"
            f"  static const Method method = {described};\n"
            "  return kiln_rt_call(model, &method, inputs, results);\n}\n"
        )

    def _state(self) -> tuple[str, list[object]]:
        """The tables of the state, and the last fields of the description."""
        state, slots = self._metadata.signature.state, interface.changing_slots(self._metadata)
        header = _checkpoint_header([state[slot].spec for slot in slots])
        rows, names, checksum_at = list[str](), list[str](), 0
        for slot in slots:
            entry, group = state[slot], slot // SLOTS_PER_ACCESSOR
            key = _checksum_key(entry.spec.name)
            checksum_at = header.index(key + str(_BLANK_CHECKSUM), checksum_at) + len(key)
            accessors = (self._entry_point(f"state${kind}.{group}") for kind in ("read", "write"))
            names += [_braces(string(name), len(rows)) for name in (entry.spec.name, *entry.aliases)]
            described = _port(entry.spec), _entry(entry.spec.name, entry.spec)
            rows.append(_braces(slot, *accessors, entry.role == "generator", checksum_at, *described))
        external = [
            _braces(self._external_pieces[weight.keys[0]], key == weight.keys[-1], _entry(key, state[weight.slot].spec))
            for weight in self._metadata.external
            for key in weight.keys
        ]
        tables = _array("ExternalWeight", "external", external), _array("Slot", "slots", rows)
        fields: list[object] = ["external", "slots", "names", len(external), len(rows), len(names), string(header)]
        return "".join([*tables, _array("StateName", "names", names)]), fields

    def _program(self, compiled: CompiledTarget) -> tuple[str, str]:
        """A target's code, and its row among the programs."""
        code, prefix, target = compiled.code, compiled.prefix, compiled.target
        lack = f"this CPU lacks {{}}, which the library's target {target.name} needs".replace
        features = [_braces(word, bit, string(lack("{}", name, 1))) for word, bit, name in needed_bits(target)]
        functions = [f"{prefix}_{number}" for number in (0, *(code.functions[name] for name in self._entry_points))]
        parts = [
            f"const KernelTable *{compiled.symbol}(uint32_t, const void *);\n" if compiled.symbol else "",
            _numbers("int", f"{prefix}_pieces", compiled.pieces) if compiled.pieces else "",
            code.source,
            f"\nstatic Function *const {prefix}_functions[] = {_braces(*functions)};\n",
            _array("Feature", f"{prefix}_features", features),
        ]
        sizes = code.local_size, code.value_count, code.global_count
        row = _braces(
            string(target.name), f"{prefix}_features", compiled.symbol or "NULL", f"{prefix}_functions", *sizes
        )
        return "".join(parts), row

    def source(self, functions: Mapping[str, str], targets: Sequence[CompiledTarget]) -> str:
        """The model's own C file, after its includes. The best target comes first."""
        methods = [self._method(method, functions[method.name]) for method in interface.methods_of(self._metadata)]
        state, state_fields = self._state()
        programs, rows = zip(*map(self._program, targets))
        weights = self._weights
        fields = ["programs", string(weights.identity), weights.size, len(weights.offsets), "piece_offsets"]
        return "\n".join(
            [
                *methods,
                *programs,
                _array("Program", "programs", rows) + _numbers("size_t", "piece_offsets", weights.offsets) + state,
                f"const Description kiln_rt_description = {_braces(*fields, *state_fields)};\n",
            ]
        )
