"""Decoding with `prompt_lookup_num_tokens` beside plain decoding, on tasks that quote their prompt and that do not.

python -m benchmarks.speculation --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from __future__ import annotations

import inspect
import statistics
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click

from benchmarks import decoders, report
from torchkiln.runtime_bridge.cpu import default_threads

_NEW_TOKENS = 160
_PASSAGE = " ".join(topics["objects"].split()[5:150])
_CODE = inspect.getsource(textwrap.indent)
_SHOPS = "\n".join(
    f"The {name} shop, opened in {1950 + 7 * at}, is at {11 + 13 * at} {street} Street. Write to {name}@example.org."
    for at, (name, street) in enumerate([("bicycle", "Alder"), ("flower", "Harbour"), ("bread", "Mill")])
)
TASKS = {
    "edit prose": f"Fix the spelling in this text, and write it out again.\n\n{_PASSAGE.replace('value', 'valeu', 1)}",
    "edit code": f"Rename `prefix` to `lead` in this function. Give only the code.\n\n```python\n{_CODE}```",
    "extract": f"{_SHOPS}\n\nList each shop's kind, address and email.",
    "extract sentences": f"{_SHOPS}\n\nCopy out, word for word, each sentence above that gives an address.",
    "write a story": "Write a story about a lighthouse keeper.",
    "explain": "Why is the sky blue?",
}


def _decode(generator: Any, task: str, **settings: Any) -> tuple[float, list[int]]:
    """Tokens a second after the first piece of text, and the tokens."""
    messages = [{"role": "user", "content": task}]
    reply = generator.chat(messages, stream=True, max_new_tokens=_NEW_TOKENS, do_sample=False, **settings)
    next(iter(reply))
    start, before = time.perf_counter(), len(reply.tokens)
    str(reply)
    return (len(reply.tokens) - before) / (time.perf_counter() - start), reply.tokens


def _row(generator: Any, name: str, rounds: int) -> list[str]:
    ways = {}, {"prompt_lookup_num_tokens": 10}
    plain, guessing = zip(*([_decode(generator, TASKS[name], **way) for way in ways] for _ in range(rounds)))
    if plain[0][1] != guessing[0][1]:
        raise click.ClickException(f"guessing has changed the tokens of {name!r}")
    before, after = (statistics.median(rate for rate, _ in turns) for turns in (plain, guessing))
    return [name, str(len(plain[0][1])), f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}"]


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--threads", type=click.IntRange(1), default=default_threads)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--folder", type=click.Path(path_type=Path), default="build/bench", help="Where the artifact is kept.")
@click.option("--reuse", is_flag=True, help="Use the artifact from the last run, without compiling again.")
def main(model: str, threads: int, rounds: int, folder: Path, reuse: bool) -> None:
    """Prints the tokens a second of the model at 4 bits."""
    generator = decoders.our_generator(decoders.Job(model, folder / Path(model).name, threads, reuse), 4)[1]
    rows = [_row(generator, name, rounds) for name in TASKS]
    click.echo(report.table(["Task", "new tokens", "plain", "with lookup", "gain"], rows))
    click.echo(f"\n{report.machine(threads, [])}")


if __name__ == "__main__":
    main()
