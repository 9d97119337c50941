"""Runs work in a forked process, so that a crash or a hang costs one result and not the run."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

_PATIENCE = 900  # seconds without a result


def _send_all(work: Callable[..., Iterable[Any]], items: Sequence[Any], pipe: Any) -> None:
    for result in work(items):
        pipe.send(result)


def isolated(
    work: Callable[[Sequence[Any]], Iterable[Any]], items: Sequence[Any], died: Callable[[Any, str], Any]
) -> Iterator[Any]:
    """Gives what `work(items)` gives: for each item, a result whose `case` is its text. `died` makes a missing one."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_all, args=(work, items, sender))
    process.start()
    sender.close()
    waiting, hung = {str(item): item for item in items}, False
    try:
        while waiting and not (hung := not receiver.poll(_PATIENCE)):
            result = receiver.recv()
            del waiting[result.case]
            yield result
    except EOFError:
        process.join()
    finally:
        process.kill()
        process.join()
    rest = list(waiting.values())
    if rest and len(items) == 1:
        yield died(rest[0], "it hung" if hung else f"the process ended with status {process.exitcode}")
    else:
        for part in filter(None, (rest[:1], rest[1:]) if len(rest) < len(items) else (rest[::2], rest[1::2])):
            yield from isolated(work, part, died)
