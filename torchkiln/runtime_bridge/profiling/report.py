"""A profile as a table, as JSON, and as a trace for Perfetto."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln.common.files import StrPath, replacing
from torchkiln.errors import ArgumentError

_SHARE_OF_F32_LANES = {"float32": 1, "float64": 0.5}


@dataclass(frozen=True)
class KernelTime:
    name: str
    kind: str
    dtype: str
    module_path: str
    source: str
    seconds: float  # from the end of the kernel before it
    busy_seconds: float  # the threads' mean time inside it
    flops: int
    bytes_moved: int
    pieces: int = 1  # that workers can share

    @property
    def gflops(self) -> float:
        return self.flops / max(self.seconds, 1e-9) / 1e9


@dataclass(frozen=True, repr=False)
class Profile:
    """The median time of each kernel of one call, in the order in which they ran."""

    method: str
    threads: int
    kernels: Sequence[KernelTime]
    peak_gflops: float | None  # measured f32 multiply-adds on as many threads; None without the compiler

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def share_of_peak(self, kernel: KernelTime) -> float | None:
        """None for integer and bf16 kernels, whose instructions have peaks of their own."""
        if not (self.peak_gflops and kernel.flops and kernel.dtype in _SHARE_OF_F32_LANES):
            return None
        return kernel.gflops / (self.peak_gflops * _SHARE_OF_F32_LANES[kernel.dtype])

    def table(self, order: str = "time", limit: int | None = None) -> str:
        """`order` is "time" (slowest first), "run" (as they ran), or "kind" (summed over each kind of kernel)."""
        if order not in ("time", "run", "kind"):
            raise ArgumentError(f'order must be "time", "run" or "kind", not {order!r}')
        kernels = self._by_kind() if order == "kind" else list(self.kernels)
        if order != "run":
            kernels.sort(key=lambda kernel: -kernel.seconds)
        rows = [["ms", "share", "busy", "GFLOP/s", "of peak", "GB/s", "kind", "dtype", "module", "source"]]
        rows += map(self._cells, [*kernels[:limit], _summed(self.kernels, "total", "")])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join(
                cell.rjust(width) if at < 6 else cell.ljust(width) for at, (cell, width) in enumerate(zip(row, widths))
            )
            for row in rows
        ]
        peak = f"measured f32 peak {self.peak_gflops:.0f} GFLOP/s" if self.peak_gflops else "peak not measured"
        title = f"{_one_line(self.method)}: {len(self.kernels)} kernels on {self.threads} threads, {peak}"
        return "\n".join([title, *map(str.rstrip, lines)])

    def _by_kind(self) -> list[KernelTime]:
        groups: dict[tuple[str, str], list[KernelTime]] = {}
        for kernel in self.kernels:
            groups.setdefault((kernel.kind, kernel.dtype), []).append(kernel)
        return [_summed(group, *key) for key, group in groups.items()]

    def _cells(self, kernel: KernelTime) -> list[str]:
        span = max(kernel.seconds, 1e-9)
        share = self.share_of_peak(kernel)
        return [
            f"{kernel.seconds * 1e3:.3f}",
            f"{kernel.seconds / max(self.seconds, 1e-9):.1%}",
            f"{kernel.busy_seconds / span:.0%}" if kernel.busy_seconds else "",
            f"{kernel.gflops:.1f}" if kernel.flops else "",
            "" if share is None else f"{share:.0%}",
            f"{kernel.bytes_moved / span / 1e9:.1f}" if kernel.bytes_moved else "",
            *map(_one_line, (kernel.kind, kernel.dtype, kernel.module_path, kernel.source)),
        ]

    def __repr__(self) -> str:
        return self.table()

    def to_dict(self) -> dict[str, Any]:
        kernels = [{**dataclasses.asdict(each), "share_of_peak": self.share_of_peak(each)} for each in self.kernels]
        return {**vars(self), "seconds": self.seconds, "kernels": kernels}

    def save_trace(self, path: StrPath) -> None:
        """Writes the kernels end to end, in the Chrome trace format that Perfetto opens."""
        events, now = [], 0.0
        for kernel in self.to_dict()["kernels"]:
            name = f"{kernel['module_path']} {kernel['kind']}".strip()
            duration = kernel["seconds"] * 1e6
            events.append({"name": name, "ph": "X", "ts": now, "dur": duration, "pid": 1, "tid": 1, "args": kernel})
            now += duration
        with replacing(path) as scratch:
            scratch.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _summed(kernels: Sequence[KernelTime], kind: str, dtype: str) -> KernelTime:
    fields = ("seconds", "busy_seconds", "flops", "bytes_moved")
    totals: dict[str, Any] = {field: sum(getattr(kernel, field) for kernel in kernels) for field in fields}
    return KernelTime(kind, kind, dtype, f"({len(kernels)} kernels)", "", **totals)


def _one_line(text: str) -> str:
    return text if text.isprintable() else repr(text)
