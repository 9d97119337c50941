"""`compile`, `lower` and `check`, which read a model. They import torch and the compiler only when they run."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchkiln.cli.inspecting import facts_of
from torchkiln.cli.shared import EXISTING_FILE, NEW_FILE, check_destinations, json_option, report, together
from torchkiln.common.options import PRECISIONS, QUANTIZE_MODES, STAGES
from torchkiln.common.progress import step
from torchkiln.errors import ArgumentError, ExportError, UnsupportedError
from torchkiln.runtime_bridge.module import LoadedModule, load

if TYPE_CHECKING:
    from torchkiln.api.exported import ExportOutput

Comparer = Callable[[LoadedModule], dict[str, Any]]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".pt2", ".mlir", ".mlirbc", ".pt", ".pth", ".bin", ".onnx", ".safetensors", ".gguf", ".json", ".vmfb")
_TARGETS = '"host" (the default), "x86-64-v2" to "v4", "aarch64", "riscv64", or TRIPLE:CPU.'


def _path_or_name(_context: click.Context, _parameter: click.Parameter, model: str) -> Path | str:
    if os.path.exists(model):
        return Path(model)
    if model.lower().endswith(_FILE_SUFFIXES) or not _HUB_NAME.fullmatch(model):
        raise click.BadParameter(f"File {model!r} does not exist.")
    return model


_model_options = together(
    click.argument("model", callback=_path_or_name),
    click.option("--quantize", type=click.Choice(QUANTIZE_MODES)),
    click.option("--calibration", multiple=True, type=EXISTING_FILE, help="For static: a batch of inputs. Repeatable."),
    click.option("--max-length", type=click.IntRange(2), help="Of a generator's prompt and new tokens together."),
    click.option(
        "--max-batch", type=click.IntRange(1), help="How many prompts or beams a generator runs side by side."
    ),
    click.option(
        "--cache-dtype", type=click.Choice(["float32"]), help="Keeps a quantized generator's cache out of f16."
    ),
    click.option("--prompt", help="The text before each input of an embedder, in place of its default prompt."),
    click.option(
        "--trust-remote-code/--ignore-remote-code",
        default=None,
        help="Run the Python code that comes with the model, or take transformers' own classes for it.",
    ),
)
_precision = click.option("--precision", type=click.Choice(PRECISIONS), default="f32", help="Of the matrix products.")


@contextlib.contextmanager
def _quiet_torch() -> Iterator[None]:
    """torch logs a traceback for a file that it cannot read, and a model may print where a pipe expects MLIR."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _is_file(model: Path | str) -> bool:
    return isinstance(model, Path) and not model.is_dir()


def _export(model: Path | str, choices: dict[str, Any], external: bool = False) -> tuple[ExportOutput, Comparer | None]:
    """`choices` are the options of `_model_options`."""
    given = [name for name, value in choices.items() if value and name != "trust_remote_code"]
    if _is_file(model) and given:
        raise ArgumentError(f"--{given[0].replace('_', '-')} is for a model's name or folder, not for a saved graph")
    if (choices["quantize"] == "static") != bool(choices["calibration"]):
        raise ArgumentError("--quantize static and --calibration FILE go together; the other modes need no data")
    with _quiet_torch():
        try:
            from torchkiln import aot
            from torchkiln.cli import model_files, pretrained
        except ImportError as error:
            raise ExportError(f"this command needs torchkiln's full installation: {error}") from None
        if not _is_file(model):
            return pretrained.export_pretrained(str(model), external_weights=external, **choices)
        with step(f"Reading {Path(model).name!r}"):
            return aot.export(model_files.read_program(Path(model)), external_weights=external), None


def _default_output(model: Path | str) -> Path:
    return Path(model).with_suffix(".vmfb") if _is_file(model) else Path(f"{Path(model).resolve().name}.vmfb")


@click.command("compile")
@_model_options
@click.option("-o", "--output", type=NEW_FILE, help="By default, MODEL's name with the suffix .vmfb.")
@click.option("--library", type=click.Path(file_okay=False, path_type=Path), help="Write a C library to this folder.")
@click.option("--target", "targets", multiple=True, help=f"{_TARGETS} Repeat it for one file that has them all.")
@_precision
@click.option("--external-weights", type=NEW_FILE, help="Keep the weights in this .irpa or safetensors file.")
@click.option("--keep-ir", type=click.Path(file_okay=False, path_type=Path), help="A folder for every stage's IR.")
@click.option("--cache/--no-cache", default=True, help="Use the disk cache.")
@json_option
def compile_(
    model: Path | str,
    output: Path | None,
    library: Path | None,
    targets: tuple[str, ...],
    precision: str,
    external_weights: Path | None,
    keep_ir: Path | None,
    cache: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Compile MODEL to a .vmfb: a name on Hugging Face, a saved model's folder, a .pt2 file or torch-dialect MLIR."""
    if library and keep_ir and not output:
        raise ArgumentError("--keep-ir shows how a .vmfb is compiled; with --library, give --output too")
    output = output or (None if library else _default_output(model))
    check_destinations([Path(model), *choices["calibration"]], output, external_weights, library)
    exported, compare = _export(model, choices, external_weights is not None)
    target = list(targets) if len(targets) > 1 else next(iter(targets), None)
    facts, lines = dict[str, Any](), list[str]()
    if library:
        with step("Compiling the library"):
            exported.save_library(library, target=target, precision=precision)
        facts["library"] = str(library)
        sources = shlex.quote(str(library))
        lines.append(f"Wrote the C library {library}. Build with: cc app.c {sources}/*.c {sources}/*.o -pthread -lm")
    if output is None:
        if external_weights is not None:
            exported.save_weights(external_weights)
        report(as_json, facts, "\n".join(lines))
        return
    with step("Compiling"):
        artifact = exported.compile(target=target, precision=precision, keep_ir=keep_ir, cache=cache)
        if external_weights is not None:
            exported.save_weights(external_weights)
        artifact.save(output)
    facts |= {"output": str(output), **facts_of(artifact)}
    lines += [f"Wrote {output}: {len(artifact):,} bytes, for {', '.join(each.cpu for each in artifact.targets)}"]
    if prompt := (facts["text"] or {}).get("fixed_prompt"):
        lines.append(f"Each text must start with the prompt {prompt!r}, which `run --text` and load_pipeline add")
    if compare is not None and facts["obstacle"]:
        lines.append("The difference from eager was not measured: this CPU cannot run the target")
    elif compare is not None:
        with step("Comparing with eager"), _quiet_torch():
            facts["difference"] = compare(load(artifact, weights=external_weights))
        lines += [
            f"Largest difference from eager in {name}: {each['largest']:.2g} ({each['share']:.2g} of its largest value)"
            for name, each in facts["difference"].items()
        ]
    report(as_json, facts, "\n".join(lines))


@click.command()
@_model_options
@click.argument("destination", default="-", type=click.Path(allow_dash=True))
@click.option("-o", "--output", type=click.Path(allow_dash=True), help="DESTINATION, as an option.")
@click.option("--stage", type=click.Choice(STAGES), default="linalg", show_default=True)
@click.option("--target", "targets", multiple=True, help=_TARGETS)
@_precision
def lower(
    model: Path | str,
    destination: str,
    output: str | None,
    stage: str,
    targets: tuple[str, ...],
    precision: str,
    **choices: Any,
) -> None:
    """Write one stage of MODEL's IR to a file, as bytecode for .mlirbc, or with - to standard output."""
    if len(targets) > 1:
        raise click.UsageError("lower takes one --target")
    output = output or destination
    check_destinations([Path(model)], None if output == "-" else Path(output))
    exported, _ = _export(model, choices)
    with step("Lowering"):
        file = sys.stdout.buffer if output == "-" else output
        exported.save_mlir(file, stage, target=next(iter(targets), None), precision=precision)


@click.command()
@_model_options
@json_option
def check(model: Path | str, as_json: bool, **choices: Any) -> None:
    """List what MODEL uses that cannot be compiled, with source lines. The status is 1 if there is any."""
    try:
        _export(model, choices)
    except UnsupportedError as error:
        report(as_json, {"supported": False, "refusals": list(map(dataclasses.asdict, error.refusals))}, str(error))
        sys.exit(1)
    report(as_json, {"supported": True, "refusals": []}, "Every op is supported.")
