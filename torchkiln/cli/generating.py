"""`generate`, which streams text and needs no torch."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import Any

import click

from torchkiln.cli import data_files
from torchkiln.cli.shared import EXISTING_FILE, threads_option
from torchkiln.cli.text import Text
from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.generation import load_generator


def _tokens(text: Text, prompt: str, system: str | None, chat: bool) -> list[int]:
    try:
        if prompt == "-":  # A file's last line break is no part of the prompt.
            prompt = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().rstrip("\n")
        f"{system}{prompt}".encode()
    except UnicodeError:
        raise ArgumentError("the prompt is not UTF-8 text") from None
    if not prompt:
        raise ArgumentError("the prompt is empty")
    if chat:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return text.encode_chat([*opening, {"role": "user", "content": prompt}])
    if system is not None:
        raise ArgumentError("--system needs a chat template, and none is in use")
    return text.encode(prompt)


def _features(prompt: str) -> Any:
    if Path(prompt).suffix.lower() != ".npy":
        raise ArgumentError("this model reads sound or pictures: give an .npy file of its processor's features")
    (features,) = data_files.read_batch(["features"], Path(prompt)).values()
    return features[0] if features.ndim > 2 and len(features) == 1 else features


@click.command()
@click.argument("artifact", type=EXISTING_FILE)
@click.argument("prompt")
@click.option("--max-new-tokens", type=click.IntRange(1), default=256, show_default=True)
@click.option("--temperature", type=click.FloatRange(0), help="0 takes the likeliest token; more than 0 samples.")
@click.option("--top-k", type=click.IntRange(0))
@click.option("--top-p", type=click.FloatRange(0, 1))
@click.option("--repetition-penalty", type=float)
@click.option("--seed", type=click.IntRange(0))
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
    text = Text(opened)
    settings = {name: value for name, value in options.items() if value is not None}
    if settings.get("temperature") == 0:
        settings |= {"do_sample": False, "temperature": 1.0}
    elif settings.keys() & {"temperature", "top_k", "top_p"}:
        settings["do_sample"] = True
    encoder = next((method for method in opened.metadata.signature.methods if method.name == "encode"), None)
    chat = chat and text.chat_template is not None
    reads_text = encoder is None or encoder.inputs[0].dtype == "int64"
    given = _tokens(text, prompt, system, chat) if reads_text else _features(prompt)
    stream = load_generator(opened, threads=threads).stream(given, num_beams=1, **settings)
    for piece in text.decode(stream, before=[] if chat or encoder else given):
        click.echo(piece, nl=False)
    click.echo()
