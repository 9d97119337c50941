"""Runs work in a forked process, so that a crash or a hang costs one result and not the run."""

from __future__ import annotations

import itertools
import multiprocessing
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import torchkiln
from torchkiln.api.checking import DIFFERS

_PATIENCE = 900  # seconds without a result


@dataclass(frozen=True)
class Outcome:
    case: str
    verdict: str
    detail: str = ""
    arguments: str = ""

    def __str__(self) -> str:
        return f"{self.verdict} {self.case} {self.arguments}: {self.detail}"


def summary(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    if isinstance(error, torchkiln.TorchkilnError):
        return f"{type(error).__name__}: {text}"
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames if "torchkiln" in frame.filename]
    return f"{type(error).__name__}: {text} ({' < '.join(places[:-5:-1])})"


def families(seeds: Sequence[int], size: int) -> list[list[int]]:
    return [list(family) for _, family in itertools.groupby(seeds, lambda seed: seed // size)]


def family_outcomes(
    seeds: Sequence[int], size: int, check: Callable[[Sequence[int]], None], program: Callable[[int], object]
) -> Iterator[Outcome]:
    """When a family fails, its members are tried alone. If none of them then fails, they all count as failed."""

    def verdict_of(members: Sequence[int]) -> tuple[str, str]:
        try:
            check(members)
        except (torchkiln.ExportError, torchkiln.UnsupportedError) as error:
            return "wrong" if DIFFERS in str(error) else "refused", summary(error)
        except Exception as error:
            return "wrong" if isinstance(error, AssertionError) and "call " in str(error) else "crash", summary(error)
        return "right", ""

    torch.set_num_threads(1)  # After a fork, autograd's threads would race to make PyTorch's pool again, and abort.
    for family in families(seeds, size):
        together = verdict_of(family)
        alone = {seed: verdict_of([seed]) for seed in family if together[0] != "right" and len(family) > 1}
        is_explained = any(verdict == together[0] for verdict, _ in alone.values())
        for seed in family:
            verdict, detail = alone[seed] if is_explained else together
            yield Outcome(str(seed), verdict, detail, "" if verdict == "right" else str(program(seed)))


def _send_all(work: Callable[..., Iterable[Any]], items: Sequence[Any], pipe: Any) -> None:
    for result in work(items):
        pipe.send(result)


def isolated(work: Callable[[Sequence[Any]], Iterable[Outcome]], items: Sequence[Any]) -> Iterator[Outcome]:
    """What `work(items)` gives, which is an outcome for each item, named by the item's text."""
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
        yield Outcome(str(rest[0]), "crash", "it hung" if hung else f"the process ended with status {process.exitcode}")
    else:
        for part in filter(None, (rest[:1], rest[1:]) if len(rest) < len(items) else (rest[::2], rest[1::2])):
            yield from isolated(work, part)
