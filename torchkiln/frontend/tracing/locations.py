"""Finds the user's line."""

from __future__ import annotations

import functools
import os
import re
import site
import sysconfig
import traceback
import warnings

import torch

from torchkiln.frontend.tracing.graph import Location

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MACHINERY = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    "<eval",
    "<frozen",
    "<string>",
)


@functools.lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    """The model's code, whether the user wrote it or a library did."""
    return not file.startswith(_MACHINERY) and (file.startswith(_INSTALLED) or not file.startswith(_STANDARD))


def is_own_file(file: str) -> bool:
    return is_users_file(file) and not file.startswith(_INSTALLED)


def users_location() -> Location:
    """The innermost line of the user's that is running."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((Location("", file, line) for file, line in frames if is_users_file(file)), Location())


def node_location(node: torch.fx.Node, outer: Location) -> Location:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = re.sub(r"^L\['self'\]\.?", "", stack[-1][0]) if stack else outer.module_path
    frames = [frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if is_users_file(frame[0])]
    return Location(path, frames[-1][0], int(frames[-1][1])) if frames else Location(path, outer.file, outer.line)


def warn(message: str) -> None:
    """At the user's line, however deep in the export."""
    location = users_location()
    warnings.warn_explicit(message, UserWarning, location.file, location.line)
