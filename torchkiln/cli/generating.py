"""`generate`, which streams text and needs no torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from torchkiln.cli import data_files
from torchkiln.cli.shared import EXISTING_FILE, threads_option
from torchkiln.cli.text import standard_input
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.generation import Generator, load_generator
from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.generation.reply import Reply
from torchkiln.runtime_bridge.generation.settings import obstacle_to_beams

_DEFAULT_NEW_TOKENS = 256


def _reply(generator: Generator, prompt: str, system: str | None, chat: bool, settings: dict[str, Any]) -> Reply:
    if not (prompt := standard_input() if prompt == "-" else prompt):
        raise ArgumentError("the prompt is empty")
    if chat and generator.has_chat_template:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return generator.chat([*opening, {"role": "user", "content": prompt}], stream=True, **settings)
    if system is not None:
        raise ArgumentError("--system needs a chat template, and none is in use")
    return generator.complete(prompt, stream=True, **settings)


def _schema(given: str) -> Any:
    """`given` is JSON, or the name of a file that holds it."""
    try:
        return json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
    except ValueError as error:
        raise ArgumentError(f"--json-schema is not JSON: {error}") from None


def _features(prompt: str) -> Any:
    if Path(prompt).suffix.lower() != ".npy":
        raise ArgumentError("this model reads sound or pictures: give an .npy file of its processor's features")
    (features,) = data_files.read_batch(["features"], Path(prompt)).values()
    return features[0] if features.ndim > 2 and len(features) == 1 else features


@click.command()
@click.argument("artifact", type=EXISTING_FILE)
@click.argument("prompt")
@click.option("--max-new-tokens", type=click.IntRange(1), default=_DEFAULT_NEW_TOKENS, show_default=True)
@click.option("--temperature", type=click.FloatRange(0), help="0 takes the likeliest token; more than 0 samples.")
@click.option("--top-k", type=click.IntRange(0))
@click.option("--top-p", type=click.FloatRange(0, 1))
@click.option("--repetition-penalty", type=float)
@click.option("--seed", type=click.IntRange(0))
@click.option("--num-beams", type=click.IntRange(1), help="By default, as the model's generation config says.")
@click.option("--stop", "stop_strings", multiple=True, help="End the text before this string. Repeatable.")
@click.option("--json-schema", help="The text will be JSON of this schema, given as JSON or as a file.")
@click.option("--prompt-lookup-num-tokens", type=click.IntRange(0), help="Guess this many tokens from the prompt.")
@click.option("--assistant-model", type=EXISTING_FILE, help="A smaller generator that guesses tokens.")
@click.option("--system", help="The system message of the chat.")
@click.option("--chat/--no-chat", default=True, help="Use the model's chat template, if it has one.")
@click.option("--language", help="Of a speech model's input.")
@click.option("--task", help='Of a speech model: "transcribe" or "translate".')
@threads_option
def generate(artifact: Path, prompt: str, system: str | None, chat: bool, threads: int | None, **options: Any) -> None:
    """Stream the text with which ARTIFACT continues or answers PROMPT, or with - standard input.

    Settings that are not given come from the model's generation config.
    """
    opened = Artifact.open(artifact)
    settings = {name: value for name, value in options.items() if value not in (None, ())}
    if settings.get("temperature") == 0:
        settings |= {"do_sample": False, "temperature": None}
    elif settings.keys() & {"temperature", "top_k", "top_p"}:
        settings["do_sample"] = True
    if "json_schema" in settings:
        settings["json_schema"] = _schema(settings["json_schema"])
    if "assistant_model" in settings:
        settings["assistant_model"] = load_generator(settings["assistant_model"], threads=threads)
    description = Description.of(opened)
    beams = 1 if "num_beams" in settings else description.defaults.get("num_beams", 1)
    if beams > 1 and (obstacle := obstacle_to_beams(beams, description.defaults | settings, description)):
        settings["num_beams"] = 1
        click.echo(f"Note: the model's config asks for {beams} beams, which are not used {obstacle}.", err=True)
    generator = load_generator(opened, threads=threads)
    encoder = next((method for method in opened.metadata.signature.methods if method.name == "encode"), None)
    if encoder is None or encoder.inputs[0].dtype == "int64":
        reply = _reply(generator, prompt, system, chat, settings)
    else:
        reply = generator.complete(_features(prompt), stream=True, **settings)
    for piece in reply:
        click.echo(piece, nl=False)
    click.echo()
    if reply.finish_reason == "length":
        is_full = len(reply.tokens) < settings["max_new_tokens"]
        limit = f"the artifact's max_length of {generator.max_length}" if is_full else "--max-new-tokens"
        click.echo(f"Note: the text was cut off after {len(reply.tokens)} tokens, by {limit}.", err=True)
