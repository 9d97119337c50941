"""`inspect` and `extract`, which read a file and run none of it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import click

from torchkiln.cli.shared import EXISTING_FILE, NEW_FILE, check_destinations, json_option, report
from torchkiln.common.size_wording import in_users_terms
from torchkiln.errors import ArtifactError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compatibility import check_compatible
from torchkiln.runtime_bridge.files.kinds import Kind, identify
from torchkiln.runtime_bridge.files.tensor_files import open_tensors
from torchkiln.runtime_bridge.tensors import describe_spec


def obstacle_to_loading(artifact: Artifact) -> str | None:
    try:
        check_compatible(artifact)
    except ArtifactError as error:
        return str(error)
    return None


def facts_of(artifact: Artifact) -> dict[str, Any]:
    metadata = artifact.metadata
    shown = ("name", "inputs", "outputs", "mutated_inputs", "ranges", "guards")
    methods = map(dataclasses.asdict, metadata.signature.methods)
    generator = metadata.extras.get("generator")
    return {
        "size": len(artifact),
        "target": dataclasses.asdict(metadata.target),
        "targets": [target.name or target.cpu for target in artifact.targets],
        "precision": metadata.precision,
        "versions": {"format": metadata.format, "torchkiln": metadata.torchkiln_version, "iree": metadata.iree_version},
        "methods": [{key: method[key] for key in shown} for method in methods],
        "state": [{**dataclasses.asdict(entry.spec), "role": entry.role} for entry in metadata.signature.state],
        "external_weights": [weight.keys[0] for weight in metadata.external],
        "generator": generator and {key: generator[key] for key in ("max_length", "max_batch", "vocabulary")},
        "text": metadata.extras.get("pipeline"),
        "obstacle": obstacle_to_loading(artifact),
    }


def _describe_artifact(artifact: Artifact) -> tuple[dict[str, Any], list[str]]:
    facts, metadata = facts_of(artifact), artifact.metadata
    lines = [
        f"size: {len(artifact):,} bytes",
        *([f"targets: {', '.join(facts['targets'])}"] if len(artifact.targets) > 1 else []),
        f"target: {metadata.target.architecture}, {metadata.target.cpu}, products in {metadata.precision}",
        f"features: {' '.join(metadata.target.features)}",
        "versions: " + ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        f"state: {len(metadata.signature.state)} tensors, {len(metadata.external)} of them external weights",
        f"on this machine: {facts['obstacle'] or 'loads'}",
    ]
    if facts["generator"]:
        lines.append("generator: " + ", ".join(f"{name} {value}" for name, value in facts["generator"].items()))
    if task := facts["text"]:
        labels = f", {len(task['labels'])} labels" if task["labels"] else ""
        lines.append(f"text: {task['kind']}, max_length {task['max_length']}{labels}")
    for method in metadata.signature.methods:
        lines.append(f"method {method.name}")
        for index, spec in enumerate(method.inputs):
            direction = "in/out" if index in method.mutated_inputs else "in"
            lines.append(f"  {direction:6} {spec.name}: {describe_spec(spec)}")
        lines += [f"  {'out':6} {spec.name}: {describe_spec(spec)}" for spec in method.outputs]
        bounds = [f"{low} <= {name}" + (f" <= {high}" if high else "") for name, (low, high) in method.ranges.items()]
        guards = [in_users_terms(guard, method) for guard in method.guards]
        lines += [f"  {'where':6} {condition}" for condition in dict.fromkeys((*bounds, *guards))]
    return facts, lines


def _describe_weights(path: Path, verify: bool) -> tuple[dict[str, Any], list[str]]:
    stored = open_tensors(path, verify=verify)
    tensors = [{"name": name, "dtype": each.dtype, "shape": list(each.shape)} for name, each in stored.items()]
    return {"tensors": tensors}, [f"{each['name']}: {each['dtype']}{each['shape']}" for each in tensors]


@click.command()
@click.argument("file", type=EXISTING_FILE)
@click.option("--verify", is_flag=True, help="Read all of it, and check it against its checksums.")
@json_option
def inspect(file: Path, verify: bool, as_json: bool) -> None:
    """Show an artifact's methods, shapes, targets, versions and size, or the tensors of a weights FILE."""
    if identify(file) in (Kind.WEIGHTS, Kind.SHARD_INDEX):
        facts, lines = _describe_weights(file, verify)
    else:
        artifact = Artifact.open(file)
        if verify:
            artifact.verify()
        facts, lines = _describe_artifact(artifact)
    if verify:
        facts["verified"] = True
        lines.append("verified: no damage found")
    report(as_json, facts, "\n".join(lines))


@click.command()
@click.argument("artifact", type=EXISTING_FILE)
@click.option("--target", required=True, help="One of those that `inspect` shows.")
@click.option("-o", "--output", type=NEW_FILE, required=True)
def extract(artifact: Path, target: str, output: Path) -> None:
    """Write one target of ARTIFACT as an ordinary .vmfb, which IREE's own tools run."""
    check_destinations([artifact], output)
    single = Artifact.open(artifact).extract(target)
    single.save(output)
    click.echo(f"Wrote {output}: {len(single):,} bytes, for {single.metadata.target.cpu}")
