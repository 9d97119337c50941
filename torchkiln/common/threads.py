"""Threads for a build's copying and hashing."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torchkiln.errors import ResourceError


class Helpers(ThreadPoolExecutor):
    def __init__(self, job: str, count: int | None = 1) -> None:
        """`job` completes "cannot ...", for when the system gives no more threads."""
        super().__init__(count)
        self._job = job

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError as error:
            raise ResourceError(f"cannot {self._job}: {error}") from None
