"""Options and reports that several commands have in common."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from torchkiln.errors import ArgumentError

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


json_option = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
threads_option = click.option(
    "--threads", type=click.IntRange(1), help="By default, the cores that this process may use."
)


def together(*decorators: Callable[..., Any]) -> Callable[..., Any]:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def report(as_json: bool, data: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(data, indent=2) if as_json else text)


def check_destinations(sources: list[Path], *destinations: Path | None) -> None:
    """Before the long work, not after it."""
    taken = {source.resolve() for source in sources}
    for path in filter(None, destinations):
        if path.resolve() in taken:
            raise ArgumentError(f"writing {str(path)!r} would replace another file of this command")
        if not path.parent.is_dir():
            raise ArgumentError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")
        taken.add(path.resolve())
