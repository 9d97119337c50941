"""The command line. Only `compile`, `lower` and `check` import torch and the compiler."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import statistics
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchkiln.cli import data_files
from torchkiln.common.options import PRECISIONS, STAGES
from torchkiln.common.progress import step
from torchkiln.common.signature import Method
from torchkiln.errors import ArgumentError, ArtifactError, ExportError, TorchkilnError, UnsupportedError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compatibility import check_compatible
from torchkiln.runtime_bridge.metadata import FORMAT_VERSION
from torchkiln.runtime_bridge.module import LoadedMethod, load
from torchkiln.runtime_bridge.tensors import describe, describe_spec
from torchkiln.version import __version__

if TYPE_CHECKING:
    from torchkiln.api.exported import ExportOutput

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (TorchkilnError, OSError, MemoryError) as error:
            raise click.ClickException(str(error) or type(error).__name__) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """Compile PyTorch models for CPUs, and run them.

    A .pt2 or .vmfb file is code: take one only from a source that you trust.
    """


def _together(*decorators: Callable[..., Any]) -> Callable[..., Any]:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


_model = click.argument("model", type=_EXISTING_FILE)
_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
_code_options = _together(
    click.option("--target", help='"host" (the default), "x86-64-v2" to "v4", "aarch64", "riscv64", or TRIPLE:CPU.'),
    click.option("--precision", type=click.Choice(PRECISIONS), default="f32", help="Of the matrix products."),
)
_call_options = _together(
    click.argument("artifact", type=_EXISTING_FILE),
    click.argument("inputs", nargs=-1, type=_EXISTING_FILE),
    click.option("-i", "--input", "more_inputs", multiple=True, type=_EXISTING_FILE, help="Another of INPUTS."),
    click.option("--method", help="Which method, if there are several."),
    click.option("--threads", type=click.IntRange(1), help="By default, the cores that this process may use."),
    click.option("--weights", type=_EXISTING_FILE, help="External weights, as .irpa or safetensors."),
)
_sizes = click.option("--size", "sizes", multiple=True, metavar="SYMBOL=N", help="A dynamic size of made-up inputs.")


def _report(as_json: bool, data: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(data, indent=2) if as_json else text)


@contextlib.contextmanager
def _quiet_torch() -> Iterator[None]:
    """torch logs a traceback for a file that it cannot read, and a model may print where a pipe expects MLIR."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _export(model: Path, external_weights: bool = False) -> ExportOutput:
    with step(f"Reading {model.name!r}"), _quiet_torch():
        try:
            import torch

            from torchkiln import aot
            from torchkiln.frontend.capture.mlir_reader import read_torch_mlir
        except ImportError as error:
            raise ExportError(
                f"this command needs torchkiln's full installation, but {error.name} is missing"
            ) from None
        if model.suffix.lower() in (".mlir", ".mlirbc"):
            program = read_torch_mlir(model)
        else:
            program = _read_pt2(torch, model)
        return aot.export(program, external_weights=external_weights)


def _read_pt2(torch: Any, model: Path) -> Any:
    # A file may use ops and result classes that these register.
    for library in ("", "torchvision", "torchao.quantization.pt2e", "transformers.modeling_outputs"):
        try:
            if library:
                __import__(library)
            with open(model, "rb") as file:
                return torch.export.load(file)
        except ImportError:
            continue
        except Exception as error:  # torch's loader has no error class of its own
            cause = str(error).strip().partition("\n")[0][:200]
            if not zipfile.is_zipfile(model):
                cause = "it is not a whole .pt2 archive"
                break
    raise ExportError(f"cannot read {str(model)!r}, which should come from torch.export.save: {cause}")


@commands.command("compile")
@_model
@click.option("-o", "--output", type=_NEW_FILE, help="By default, MODEL with the suffix .vmfb.")
@_code_options
@click.option("--external-weights", type=_NEW_FILE, help="Keep the weights in this .irpa or safetensors file.")
@click.option("--keep-ir", type=click.Path(file_okay=False, path_type=Path), help="A folder for every stage's IR.")
@click.option("--cache/--no-cache", default=True, help="Use the disk cache.")
@_json
def compile_(model: Path, output: Path | None, external_weights: Path | None, as_json: bool, **options: Any) -> None:
    """Compile MODEL, a .pt2 file or torch-dialect MLIR, to a .vmfb."""
    output = output or model.with_suffix(".vmfb")
    _check_destinations([model], output, external_weights)
    exported = _export(model, external_weights is not None)
    with step("Compiling"):
        artifact = exported.compile(**options)
        if external_weights is not None:
            exported.save_weights(external_weights)
        artifact.save(output)
    text = f"Wrote {output}: {len(artifact):,} bytes, for {artifact.metadata.target.cpu}"
    _report(as_json, {"output": str(output), **_facts(artifact)}, text)


def _check_destinations(sources: list[Path], *destinations: Path | None) -> None:
    """Before the long work, not after it."""
    taken = {source.resolve() for source in sources}
    for path in filter(None, destinations):
        if path.resolve() in taken:
            raise ArgumentError(f"writing {str(path)!r} would replace another file of this command")
        if not path.parent.is_dir():
            raise ArgumentError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")
        taken.add(path.resolve())


@commands.command()
@_model
@click.argument("destination", default="-", type=click.Path(allow_dash=True))
@click.option("-o", "--output", type=click.Path(allow_dash=True), help="DESTINATION, as an option.")
@click.option("--stage", type=click.Choice(STAGES), default="linalg", show_default=True)
@_code_options
def lower(model: Path, destination: str, output: str | None, stage: str, **options: Any) -> None:
    """Write MODEL, a .pt2 file or torch-dialect MLIR, to a .mlir or .mlirbc file, or with - to standard output."""
    output = output or destination
    _check_destinations([model], None if output == "-" else Path(output))
    exported = _export(model)
    with step("Lowering"):
        exported.save_mlir(sys.stdout.buffer if output == "-" else output, stage, **options)


@commands.command()
@_model
@_json
def check(model: Path, as_json: bool) -> None:
    """List what MODEL uses that cannot be compiled, with source lines. The status is 1 if there is any."""
    try:
        _export(model)
    except UnsupportedError as error:
        _report(as_json, {"supported": False, "refusals": list(map(dataclasses.asdict, error.refusals))}, str(error))
        sys.exit(1)
    _report(as_json, {"supported": True, "refusals": []}, "Every op is supported.")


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


@commands.command()
@_call_options
@click.option("-o", "--output", type=_NEW_FILE, help="An .npy, .npz or .safetensors file for the results.")
@_json
def run(
    inputs: tuple[Path, ...], more_inputs: tuple[Path, ...], output: Path | None, as_json: bool, **options: Any
) -> None:
    """Call ARTIFACT once on INPUTS: .npy files in order, or .npz or safetensors files by input name."""
    method, _ = _method(**options)
    signature = method.signature
    specs = [*signature.outputs, *(signature.inputs[index] for index in signature.mutated_inputs)]
    if output is not None:
        _check_destinations([], output)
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
    _report(as_json, {"output": output and str(output), "results": described}, "\n".join(lines))


@commands.command()
@_call_options
@_sizes
@click.option("--seconds", type=click.FloatRange(0, 86400), default=2.0, show_default=True, help="How long to measure.")
@_json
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
    _report(as_json, {"method": method.name, "threads": threads, "calls": len(times), **figures}, text)


@commands.command()
@_call_options
@_sizes
@click.option("--order", type=click.Choice(["time", "run", "kind"]), default="time", show_default=True)
@click.option("--trace", type=_NEW_FILE, help="Also write a trace that Perfetto opens.")
@_json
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
    _check_destinations([options["artifact"], *inputs, *more_inputs], trace)
    arrays = _given_or_made_up(method.signature, inputs + more_inputs, sizes)
    with step("Profiling"):
        measured = method.profile_flat(arrays)
    if trace is not None:
        measured.save_trace(trace)
    _report(as_json, measured.to_dict(), measured.table(order))


def _facts(artifact: Artifact) -> dict[str, Any]:
    metadata = artifact.metadata
    try:
        check_compatible(artifact)
        obstacle = None
    except ArtifactError as error:
        obstacle = str(error)
    shown = ("name", "inputs", "outputs", "mutated_inputs", "ranges", "guards")
    methods = map(dataclasses.asdict, metadata.signature.methods)
    return {
        "size": len(artifact),
        "target": dataclasses.asdict(metadata.target),
        "precision": metadata.precision,
        "versions": {"format": FORMAT_VERSION, "torchkiln": metadata.torchkiln_version, "iree": metadata.iree_version},
        "methods": [{key: method[key] for key in shown} for method in methods],
        "state": [{**dataclasses.asdict(entry.spec), "role": entry.role} for entry in metadata.signature.state],
        "external_weights": [weight.keys[0] for weight in metadata.external],
        "obstacle": obstacle,
    }


@commands.command()
@click.argument("artifact", type=_EXISTING_FILE)
@_json
def inspect(artifact: Path, as_json: bool) -> None:
    """Show ARTIFACT's methods, shapes, target, versions and size, without running any of it."""
    opened = Artifact.open(artifact)
    facts, metadata = _facts(opened), opened.metadata
    lines = [
        f"size: {len(opened):,} bytes",
        f"target: {metadata.target.architecture}, {metadata.target.cpu}, products in {metadata.precision}",
        f"features: {' '.join(metadata.target.features)}",
        "versions: " + ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        f"state: {len(metadata.signature.state)} tensors, {len(metadata.external)} of them external weights",
        f"on this machine: {facts['obstacle'] or 'loads'}",
    ]
    for method in metadata.signature.methods:
        lines.append(f"method {method.name}")
        for index, spec in enumerate(method.inputs):
            lines.append(
                f"  {'in/out' if index in method.mutated_inputs else 'in':6} {spec.name}: {describe_spec(spec)}"
            )
        lines += [f"  {'out':6} {spec.name}: {describe_spec(spec)}" for spec in method.outputs]
        bounds = [f"{low} <= {name}" + (f" <= {high}" if high else "") for name, (low, high) in method.ranges.items()]
        lines += [f"  {'where':6} {condition}" for condition in (*bounds, *method.guards)]
    _report(as_json, facts, "\n".join(lines))
