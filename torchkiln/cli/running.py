"""`run`, `bench` and `profile`, which call an artifact and need no torch."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Any

import click

from torchkiln.cli import data_files
from torchkiln.cli.shared import (
    EXISTING_FILE,
    NEW_FILE,
    check_destinations,
    json_option,
    report,
    threads_option,
    together,
)
from torchkiln.cli.text import lines_of_standard_input
from torchkiln.common.progress import step
from torchkiln.common.signature import Method
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.module import LoadedMethod, load
from torchkiln.runtime_bridge.tensors import describe
from torchkiln.runtime_bridge.text.pipeline import Pipeline, load_pipeline

_FILE_OR_FOLDER = click.Path(exists=True, path_type=Path)
_call_options = together(
    click.argument("artifact", type=EXISTING_FILE),
    click.argument("inputs", nargs=-1, type=EXISTING_FILE),
    click.option("-i", "--input", "more_inputs", multiple=True, type=EXISTING_FILE, help="Another of INPUTS."),
    click.option("--method", help="Which method, if there are several."),
    threads_option,
    click.option(
        "--weights", type=_FILE_OR_FOLDER, help="External weights: .irpa, safetensors, or their index or folder."
    ),
)
_sizes = click.option("--size", "sizes", multiple=True, metavar="SYMBOL=N", help="A dynamic size of made-up inputs.")


def _method(artifact: Path, method: str | None, threads: int | None, weights: Path | None) -> tuple[LoadedMethod, int]:
    module = load(artifact, threads=threads, weights=weights)
    return module[method or (module.methods[0] if len(module.methods) == 1 else "main")], module.threads


def _given_or_made_up(method: Method, files: tuple[Path, ...], sizes: tuple[str, ...]) -> list[Any]:
    if files and sizes:
        raise ArgumentError("--size is for made-up inputs, and cannot go with input files")
    if files:
        return data_files.read_inputs(method, files)
    pairs = [size.partition("=")[::2] for size in sizes]
    if not all(number.isdecimal() for _, number in pairs):
        raise ArgumentError("--size takes a symbol and a number, such as s0=8; `torchkiln inspect` shows the symbols")
    return data_files.made_up_inputs(method, {name: int(number) for name, number in pairs})


def _run_on_texts(
    pipeline: Pipeline, given: tuple[str, ...], prompt_name: str | None, output: Path | None, as_json: bool
) -> None:
    task = pipeline.task
    if output is not None:
        if task.kind != "embedding":
            raise ArgumentError("-o is for an embedder's vectors; for labels, redirect the output of --json")
        check_destinations([], output)
        data_files.check_output(output, pipeline.module["main"].signature.outputs)
    texts = [text for each in given for text in (lines_of_standard_input() if each == "-" else [each])]
    results = pipeline(texts, prompt_name=prompt_name)
    if output is not None:
        data_files.write_outputs(output, {task.result: results})
        report(as_json, {"output": str(output), "shape": results.shape}, f"{task.result}: {describe(results)}")
        return
    if task.kind == "embedding":
        results, lines = results.tolist(), [" ".join(map(str, vector)) for vector in results]
    elif task.kind == "classification":
        lines = [f"{each['label']}\t{each['score']:.4f}" for each in results]
    else:
        lines = [" ".join(f"{each['token']}/{each['label']}" for each in tokens) for tokens in results]
    report(as_json, {"results": results}, "\n".join(lines))


@click.command()
@_call_options
@click.option("-o", "--output", type=NEW_FILE, help="An .npy, .npz or .safetensors file for the results.")
@click.option("--text", "texts", multiple=True, help="For a classifier or embedder. Repeatable; - reads one a line.")
@click.option("--prompt-name", help="Which of an embedder's prompts stands before each --text.")
@json_option
def run(
    inputs: tuple[Path, ...],
    more_inputs: tuple[Path, ...],
    output: Path | None,
    texts: tuple[str, ...],
    prompt_name: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Call ARTIFACT once on INPUTS: .npy files in order, or .npz or safetensors files by input name; or on --text."""
    if texts and (inputs or more_inputs or options["method"]) or (prompt_name and not texts):
        raise click.UsageError("--text takes the place of input files and --method, and --prompt-name needs it")
    if texts:
        pipeline = load_pipeline(options["artifact"], threads=options["threads"], weights=options["weights"])
        _run_on_texts(pipeline, texts, prompt_name, output, as_json)
        return
    method, _ = _method(**options)
    signature = method.signature
    specs = [*signature.outputs, *(signature.inputs[index] for index in signature.mutated_inputs)]
    if output is not None:
        check_destinations([], output)
        data_files.check_output(output, specs)
    arrays = data_files.read_inputs(signature, inputs + more_inputs)
    for index in signature.mutated_inputs:
        arrays[index] = arrays[index].copy()
    values = [*method.call_flat(arrays), *(arrays[index] for index in signature.mutated_inputs)]
    results = {spec.name: value for spec, value in zip(specs, values, strict=True)}
    if output is not None:
        data_files.write_outputs(output, results)
    described = [{"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in results.items()]
    lines = [f"{name}: {describe(x)}" + ("" if output else f"\n{x}") for name, x in results.items()]
    report(as_json, {"output": output and str(output), "results": described}, "\n".join(lines))


@click.command()
@_call_options
@_sizes
@click.option("--seconds", type=click.FloatRange(0, 86400), default=2.0, show_default=True, help="How long to measure.")
@json_option
def bench(
    inputs: tuple[Path, ...],
    more_inputs: tuple[Path, ...],
    sizes: tuple[str, ...],
    seconds: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Time calls of ARTIFACT, on INPUTS or on made-up ones."""
    method, threads = _method(**options)
    arrays = [array.copy() for array in _given_or_made_up(method.signature, inputs + more_inputs, sizes)]
    method.call_flat(arrays)
    times: list[float] = []
    with step("Measuring"):
        deadline = time.perf_counter() + seconds
        while len(times) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            method.call_flat(arrays)
            times.append((time.perf_counter() - start) * 1e3)
    figures = {
        "median_ms": statistics.median(times),
        "min_ms": min(times),
        "p90_ms": sorted(times)[len(times) * 9 // 10],
    }
    text = ", ".join(f"{name.removesuffix('_ms')} {value:.3f} ms" for name, value in figures.items())
    text = f"{method.name}({', '.join(map(describe, arrays))}): {text} ({len(times)} calls, {threads} threads)"
    report(as_json, {"method": method.name, "threads": threads, "calls": len(times), **figures}, text)


@click.command()
@_call_options
@_sizes
@click.option("--order", type=click.Choice(["time", "run", "kind"]), default="time", show_default=True)
@click.option("--trace", type=NEW_FILE, help="Also write a trace that Perfetto opens.")
@json_option
def profile(
    inputs: tuple[Path, ...],
    more_inputs: tuple[Path, ...],
    sizes: tuple[str, ...],
    order: str,
    trace: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time each kernel of ARTIFACT, on INPUTS or on made-up ones."""
    method, _ = _method(**options)
    check_destinations([options["artifact"], *inputs, *more_inputs], trace)
    arrays = _given_or_made_up(method.signature, inputs + more_inputs, sizes)
    with step("Profiling"):
        measured = method.profile_flat(arrays)
    if trace is not None:
        measured.save_trace(trace)
    report(as_json, measured.to_dict(), measured.table(order))
