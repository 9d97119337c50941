"""Times each dispatch of a method.

IREE's Python bindings cannot start its profiler, so the artifact runs in `iree-benchmark-module`, on the same kind of
device and the same inputs, and from its initial state.
"""

from __future__ import annotations

import collections
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln.common.signature import KernelRecord, Method, Size
from torchkiln.common.size_expressions import evaluate, symbols_in
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge import weights
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.cpu import runtime_tool
from torchkiln.runtime_bridge.execution import devices
from torchkiln.runtime_bridge.execution.session import translate_status
from torchkiln.runtime_bridge.files import tensor_files
from torchkiln.runtime_bridge.metadata import ExternalWeight
from torchkiln.runtime_bridge.profiling.report import KernelTime, Profile
from torchkiln.runtime_bridge.shapes import bind_sizes
from torchkiln.runtime_bridge.tensors import as_bytes, tool_type

_WARM_UP_CALLS = 2

Event = dict[str, Any]


def profile(
    artifact: Artifact,
    method: Method,
    inputs: Sequence[np.ndarray],
    external: Mapping[ExternalWeight, np.ndarray],
    threads: int,
    repeat: int,
) -> Profile:
    if not isinstance(repeat, int) or repeat < 1:
        raise ArgumentError(f"repeat must be a positive whole number, not {repeat!r}")
    warm_up = _WARM_UP_CALLS if repeat > 1 else 0
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as folder:
        flags = _write_inputs(Path(folder), artifact, inputs, external)
        events = _record(Path(folder), [*flags, f"--function={method.name}"], threads, warm_up + repeat)
    length, uneven = divmod(len(events), warm_up + repeat)
    calls = [events[index * length : (index + 1) * length] for index in range(warm_up, warm_up + repeat)]
    if uneven or len({tuple(sorted(map(_name, call))) for call in calls}) > 1:
        # State has steered the calls differently, so they cannot be told apart.
        return profile(artifact, method, inputs, external, threads, repeat=1)
    samples = collections.defaultdict(list)
    for call in calls:
        for key, sample in _attribute(call, threads):
            samples[key].append(sample)
    records = collections.defaultdict(list)
    for record in artifact.metadata.kernels.get(method.name, ()):
        records[record.name].append(record)
    sizes = bind_sizes(method, [array.shape for array in inputs])
    rows = []
    for (name, occurrence), values in samples.items():
        known = records[name] or [KernelRecord(name, name, "", "", "", 0, 0)]
        rows.append(_row(known[occurrence % len(known)], values, sizes))
    return Profile(method.name, threads, rows, _peak_gflops(threads))


def _peak_gflops(threads: int) -> float | None:
    try:
        from torchkiln.runtime_bridge.compiling.peak import measure_peak
    except ImportError:  # an installation without the compiler
        return None
    return measure_peak(threads)


def _write_inputs(
    folder: Path, artifact: Artifact, inputs: Sequence[np.ndarray], external: Mapping[ExternalWeight, np.ndarray]
) -> list[str]:
    (folder / "model.vmfb").write_bytes(artifact.module_memory())
    flags = ["--module=model.vmfb", "--module_mode=mmap"]
    for index, array in enumerate(inputs):
        (folder / f"{index}.bin").write_bytes(as_bytes(array).data)
        flags.append(f"--input={tool_type(array.shape, array.dtype.name)}" + (f"=@{index}.bin" if array.size else ""))
    for index, (scope, arrays) in enumerate(weights.by_scope(external).items()):
        tensor_files.write_tensors(folder / f"{index}.irpa", arrays)
        flags.append(f"--parameters={scope}={index}.irpa" if scope else f"--parameters={index}.irpa")
    return flags


def _record(folder: Path, flags: list[str], threads: int, calls: int) -> list[Event]:
    def run(tool: str, *arguments: str) -> str:
        done = subprocess.run([runtime_tool(tool), *arguments], cwd=folder, capture_output=True)
        if done.returncode:
            raise translate_status(done.stderr.decode(errors="replace")[-2000:])
        return done.stdout.decode(errors="replace")

    run(
        "iree-benchmark-module",
        *flags,
        *devices.tool_flags(threads),
        f"--benchmark_min_time={calls}x",
        "--device_profiling_mode=host-execution,executable-metadata",
        "--device_profiling_output=profile",
    )
    lines = run("iree-profile", "export", "--format=ireeperf-jsonl", "--output=-", "profile").splitlines()
    events = [json.loads(line) for line in lines if '"host_execution_event"' in line]
    events = [event for event in events if event["op"] in ("dispatch", "copy", "fill", "update")]
    return sorted(events, key=lambda event: (event["submission_id"], event["command_index"]))


def _name(event: Event) -> str:
    return event["key"] or event["op"]


def _end(events: list[Event]) -> int:
    return max(event["end_host_time_ns"] for event in events)


def _overlapping(call: list[Event]) -> list[list[Event]]:
    groups: list[list[Event]] = []
    for event in sorted(call, key=lambda event: event["start_host_time_ns"]):
        if groups and event["start_host_time_ns"] < _end(groups[-1]):
            groups[-1].append(event)
        else:
            groups.append([event])
    return groups


def _attribute(call: list[Event], threads: int) -> Iterator[tuple[tuple[str, int], tuple[float, float]]]:
    """Dispatches that ran together share the time since the ones before them ended, by how busy each was."""
    seconds: dict[int, float] = {}
    groups = _overlapping(call)
    for before, group in zip([[], *groups], groups):
        follows = before and before[0]["submission_id"] == group[0]["submission_id"]
        span = _end(group) - (_end(before) if follows else group[0]["start_host_time_ns"])
        weights = [event["tile_duration_sum_ns"] or event["duration_ns"] or 1 for event in group]
        seconds.update(
            (event["event_id"], span * 1e-9 * weight / sum(weights)) for event, weight in zip(group, weights)
        )
    seen: collections.Counter[str] = collections.Counter()
    for event in call:
        busy = event["tile_duration_sum_ns"] * 1e-9 / threads
        yield (_name(event), seen[_name(event)]), (seconds[event["event_id"]], busy)
        seen[_name(event)] += 1


def _row(record: KernelRecord, samples: list[tuple[float, float]], sizes: dict[str, int]) -> KernelTime:
    def amount(size: Size) -> int:
        return int(evaluate(size, sizes)) if symbols_in(size) <= sizes.keys() else 0

    seconds, busy_seconds = map(statistics.median, zip(*samples))
    described = (record.name, record.kind, record.dtype, record.module_path, record.source)
    return KernelTime(
        *described, seconds, busy_seconds, *map(amount, (record.flops, record.bytes_moved, record.pieces))
    )
