"""The command line. Only `compile`, `lower` and `check` import torch and the compiler."""

from __future__ import annotations

import warnings
from typing import Any

import click

from torchkiln.cli.compiling import check, compile_, lower
from torchkiln.cli.generating import generate
from torchkiln.cli.inspecting import extract, inspect
from torchkiln.cli.running import bench, profile, run
from torchkiln.errors import TorchkilnError
from torchkiln.version import __version__


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"\nWarning: {message}", err=True)
                return super().invoke(context)
        except BrokenPipeError:
            raise
        except (TorchkilnError, OSError, MemoryError) as error:
            raise click.ClickException(str(error) or type(error).__name__) from None


@click.group(
    cls=_Commands,
    commands=[check, compile_, lower, inspect, extract, run, generate, bench, profile],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def commands() -> None:
    """Compile PyTorch models for CPUs, and run them.

    A .pt2 or .vmfb file is code: take one only from a source that you trust.
    """
