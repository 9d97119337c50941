"""Tables and the chart, and their places in the manual."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.engines import PEERS
from benchmarks.race import Result
from torchkiln.common.files import replacing

DOCS = Path(__file__).parent.parent / "docs"

Results = Mapping[str, Mapping[str, Result]]  # by model, then by engine


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def machine(threads: int, packages: Iterable[str] = ("torch",)) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = next(iter(re.findall(r"model name\s*: (.*)", text)), platform.machine())
    vectors = next((label for flag, label in (("avx512f", ", AVX-512"), ("avx2", ", AVX2")) if flag in text), "")
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
    return f"{name}{vectors}, {threads} threads{versions and f'; {versions}'}."


def publish(section: str, text: str, page: str = "performance.md") -> None:
    """Replaces what stands between `<!-- bench:section -->` and `<!-- /bench -->`, or appends such a block."""
    path = DOCS / page
    old = path.read_text() if path.exists() else ""
    block = f"<!-- bench:{section} -->\n{text}\n<!-- /bench -->"
    new, count = re.subn(f"<!-- bench:{re.escape(section)} -->.*?<!-- /bench -->", lambda _: block, old, flags=re.S)
    with replacing(path) as scratch:
        scratch.write_text(new if count else f"{old}\n{block}\n")


def milliseconds(result: Result) -> str:
    return "fails" if result.median is None else f"{result.median:.{2 if result.median < 10 else 1}f}"


def _fastest_peer(results: Mapping[str, Result]) -> float | None:
    return min((each.median for name, each in results.items() if name in PEERS and each.median), default=None)


def race_table(results: Results) -> str:
    engines = list(next(iter(results.values())))
    rows, ratios = [], []
    for model, row in results.items():
        ours, peer = row.get("torchkiln", Result()), _fastest_peer(row)
        ratios += [ours.median / peer] if ours.median and peer else []
        ratio = f"{ratios[-1]:.2f}" if ours.median and peer else ""
        rows.append([model, *map(milliseconds, row.values()), ratio, f"{ours.error:.0e}" if ours.median else ""])
    text = table(["Median ms", *engines, "ours / fastest peer", "our error"], rows)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        text += f"\n\nGeometric mean of the {len(ratios)} ratios: **{mean:.2f}**. The worst: **{max(ratios):.2f}**."
    return text


def draw_chart(results: Results, caption: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "torchkiln", "svg.fonttype": "none"})
    colours = dict(
        zip([*PEERS, "torchkiln"], ["#c9c9c9", "#8f8f8f", "#7fb2d9", "#2f6fa8", "#b79fd1", "#a6cf9b", "#d9541e"])
    )
    engines = [engine for engine in next(iter(results.values())) if engine in colours]
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(engines)
    for place, engine in enumerate(engines):
        speeds = [(_fastest_peer(row) or 0) / (row[engine].median or float("inf")) for row in results.values()]
        positions = [index - 0.42 + (place + 0.5) * width for index in range(len(results))]
        bars = axes.bar(positions, speeds, width, label=engine, color=colours[engine])
        if engine == "torchkiln":
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("speed (fastest peer = 1)")
    axes.set_xlabel(caption, fontsize=7)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    with replacing(DOCS / "performance.svg") as scratch:
        figure.savefig(scratch, format="svg", metadata={"Date": None})
