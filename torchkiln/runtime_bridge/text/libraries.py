"""Imports the libraries that only text needs."""

from __future__ import annotations

import importlib
from typing import Any

from torchkiln.errors import TorchkilnError


class _MissingLibrary(TorchkilnError, ImportError):
    pass


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise _MissingLibrary(f"this needs {package}: install the `text` extra, or `pip install {package}`") from None
