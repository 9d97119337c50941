"""python -m benchmarks: runs suites, and after a complete one regenerates its table in docs/performance.md."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

from benchmarks import race, report
from benchmarks.engines import ENGINES, PEERS, Job
from benchmarks.race import Result
from benchmarks.workloads import HELD_OUT, MAIN, OTHER_KINDS, SERVICES, WORKLOADS
from torchkiln.common.progress import step
from torchkiln.runtime_bridge.cpu import default_threads

_QUICK_PEERS = ["eager", "onnxruntime", "openvino"]
_TIME_LOAD = """
import sys, time, torchkiln
start = time.perf_counter()
torchkiln.load(sys.argv[1])
print((time.perf_counter() - start) * 1e3)
"""


@dataclass
class Settings:
    models: Sequence[str]
    engines: Sequence[str]
    threads: int
    rounds: int
    folder: Path
    avx2: bool
    reuse: bool
    publishes: bool
    prepared: set[tuple[str, str]] = field(default_factory=set)

    def prepare(self, model: str, engine: str) -> Job:
        if model not in WORKLOADS:
            raise click.BadParameter(f"{model!r} is not one of {', '.join(WORKLOADS)}")
        job = Job(model, self.folder / (f"{model}-avx2" if self.avx2 else model), self.threads, self.avx2)
        race.prepare(job, engine, reuse=self.reuse or (model, engine) in self.prepared)
        self.prepared.add((model, engine))
        return job

    def captioned(self, table: str) -> str:
        return f"{table}\n\n{report.machine(self.threads)}"

    def race(self, model: str, entrants: dict[str, tuple[str, int]]) -> dict[str, Result]:
        """`entrants` gives each label an engine and its threads."""
        ready, results = {}, {label: Result() for label in entrants}
        for label, (engine, threads) in entrants.items():
            try:
                ready[label] = engine, dataclasses.replace(self.prepare(model, engine), threads=threads)
            except RuntimeError as error:
                results[label].failure = str(error)
        with step(f"{model}: racing"):
            results.update(race.race(ready, self.rounds))
        for label, result in results.items():
            figures = (
                result.failure or f"median {result.median:.2f} ms, best {min(result.times):.2f} ({result.variant})"
            )
            click.echo(f"  {label}: {figures}", err=True)
        return results


def _against_peers(settings: Settings, models: Sequence[str], peers: Sequence[str], chart: bool) -> str:
    engines = settings.engines or [*peers, "torchkiln"]
    if settings.avx2:  # These cannot be held to it.
        engines = [engine for engine in engines if engine not in ("onnxruntime", "executorch")]
    entrants = {engine: (engine, settings.threads) for engine in engines}
    results = {model: settings.race(model, entrants) for model in settings.models or models}
    packages = ["torch", *filter(None, (ENGINES[engine].package for engine in engines))]
    caption = report.machine(settings.threads, packages) + (" Held to AVX2." if settings.avx2 else "")
    if chart and settings.publishes and not settings.avx2:
        report.draw_chart(results, caption)
    return f"{report.race_table(results)}\n\n{caption}"


def _pairs(settings: Settings, models: Sequence[str], entrants: dict[str, tuple[str, int]]) -> str:
    rows = []
    for model in settings.models or models:
        first, second = settings.race(model, entrants).values()
        ratio = f"{first.median / second.median:.2f}" if first.median and second.median else ""
        rows.append([model, report.milliseconds(first), report.milliseconds(second), ratio])
    return settings.captioned(report.table(["Median ms", *entrants, "ratio"], rows))


def _dynamic(settings: Settings) -> str:
    entrants = {"dynamic": ("torchkiln-dynamic", settings.threads), "static": ("torchkiln", settings.threads)}
    return _pairs(settings, ["resnet18", "mobilenet_v2", "minilm", "bert"], entrants)


def _threads(settings: Settings) -> str:
    count = max(settings.threads, 2)
    return _pairs(
        settings, ["resnet50", "bert"], {"1 thread": ("torchkiln", 1), f"{count} threads": ("torchkiln", count)}
    )


def _ways_in(settings: Settings) -> str:
    engines = settings.engines or [
        *("onnxruntime", "openvino", "torchkiln", "torchkiln-external"),
        *("backend-frozen", "backend", "inductor-default"),
    ]
    entrants = {engine: (engine, settings.threads) for engine in engines}
    results = {model: settings.race(model, entrants) for model in settings.models or ["resnet18", "minilm"]}
    rows = [[model, *map(report.milliseconds, row.values())] for model, row in results.items()]
    return settings.captioned(report.table(["Median ms", *engines], rows))


def _scaling(settings: Settings) -> str:
    import torchkiln
    from benchmarks import decoders, generation, scaling

    rows = []
    for model in settings.models or ["resnet50", "bert"]:
        job = settings.prepare(model, "torchkiln")
        run = torchkiln.load(job.folder / "static.vmfb", threads=1)
        rows.append(scaling.row(model, run["main"], race.read_reference(job)[0]))
    job = generation.Plan(1, 1, folder=settings.folder, reuse=settings.reuse).job("smollm2-135m")
    step = torchkiln.load(decoders.our_generator(job, 4)[0], threads=1)["step"]
    rows.append(
        scaling.row("smollm2-135m, int4, token 512", step, scaling.decode_arguments(512, decoders.CACHE_LENGTH))
    )
    return settings.captioned(report.table(scaling.HEADER, rows))


def _calls(settings: Settings) -> str:
    from benchmarks import calls

    return settings.captioned(calls.measure())


def _embeddings(settings: Settings) -> str:
    from benchmarks import embeddings

    return embeddings.measure(settings.threads, max(settings.rounds // 3, 1))


def _costs(settings: Settings) -> str:
    rows = []
    for model in settings.models or MAIN:
        folder = settings.prepare(model, "torchkiln").folder
        cost = json.loads((folder / "static.json").read_text())
        load = float(subprocess.check_output([sys.executable, "-c", _TIME_LOAD, folder / "static.vmfb"]))
        sizes = (cost["weight_bytes"], (folder / "static.vmfb").stat().st_size, cost["peak_bytes"])
        times = (f"{cost['export_seconds']:.1f}", f"{cost['compile_seconds']:.1f}", f"{load:.0f}")
        rows.append([model, *times, *(f"{size / 1e6:.0f}" for size in sizes)])
    header = ["Model", "export s", "compile s", "load ms", "weights MB", "artifact MB", "peak memory MB"]
    return settings.captioned(report.table(header, rows))


def _overheads(settings: Settings) -> str:
    from benchmarks import overheads

    with step("Measuring overheads"):
        return settings.captioned(overheads.measure())


def _quantized(settings: Settings) -> str:
    from benchmarks import quantized

    return quantized.measure(settings.threads, settings.rounds, settings.models, settings.avx2)


def _c_library(settings: Settings) -> str:
    from benchmarks import c_library

    return c_library.measure(settings.threads, settings.rounds, settings.models, settings.folder, settings.reuse)


def _own_suite(module: str) -> Callable[[Settings], str]:
    """A suite with models of its own, whose module has `measure(threads, rounds, names)`."""

    def run(settings: Settings) -> str:
        measure = importlib.import_module(f"benchmarks.{module}").measure
        return measure(settings.threads, settings.rounds, settings.models)

    return run


SUITES: dict[str, Callable[[Settings], str]] = {
    "main": lambda settings: _against_peers(settings, list(MAIN), list(PEERS), chart=True),
    "held-out": lambda settings: _against_peers(settings, list(HELD_OUT), _QUICK_PEERS, False),
    "other-kinds": lambda settings: _against_peers(settings, list(OTHER_KINDS), _QUICK_PEERS, False),
    "services": lambda settings: _against_peers(settings, list(SERVICES), _QUICK_PEERS, False),
    "dynamic": _dynamic,
    "threads": _threads,
    "ways-in": _ways_in,
    "scaling": _scaling,
    "calls": _calls,
    "embeddings": _embeddings,
    "costs": _costs,
    "overheads": _overheads,
    "first-answer": _own_suite("first_answer"),
    "builds": _own_suite("builds"),
    "layers": _own_suite("layers"),
    "training": _own_suite("training"),
    "generation": _own_suite("generation"),
    "real-sizes": _own_suite("real_sizes"),
    "quantized": _quantized,
    "c-library": _c_library,
}
_PAGES = {"c-library": "c-library.md"}


def _names(known: Sequence[str] = ()) -> Callable[..., list[str]]:
    def parse(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[str]:
        names = text.split(",") if text else []
        if unknown := [name for name in names if known and name not in known]:
            raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--models", callback=_names(), help=f"Some of the suite's own, or of: {', '.join(WORKLOADS)}.")
@click.option("--engines", callback=_names(list(ENGINES)), help=f"Some of: {', '.join(ENGINES)}.")
@click.option("--threads", type=click.IntRange(1), default=default_threads)
@click.option("--rounds", type=click.IntRange(1), default=8, show_default=True, help="Turns of 0.3 s for each engine.")
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench", help="Where peers' exports are kept.")
@click.option("--avx2", is_flag=True, help="Hold every engine to AVX2.")
@click.option("--reuse", is_flag=True, help="Use our artifacts from the last run, without compiling again.")
@click.option("--publish/--no-publish", default=None, help="Write the docs. By default, unless a subset is chosen.")
def main(suites: tuple[str, ...], publish: bool | None, **options: object) -> None:
    """Runs SUITES: by default all, or only `main` if models or engines are chosen."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no stopped engine is left behind
    is_subset = bool(options["models"] or options["engines"])
    settings = Settings(publishes=not is_subset if publish is None else publish, **options)  # type: ignore[arg-type]
    if settings.avx2:
        os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2", ATEN_CPU_CAPABILITY="avx2")
    for suite in suites or (["main"] if is_subset else SUITES):
        text = SUITES[suite](settings)
        click.echo(f"\n{text}\n")
        if settings.publishes:
            report.publish(f"{suite}-avx2" if settings.avx2 else suite, text, _PAGES.get(suite, "performance.md"))


if __name__ == "__main__":
    main()
