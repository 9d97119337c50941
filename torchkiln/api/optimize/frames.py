"""Decides, for each Python frame that a model enters, whether TorchDynamo traces it or it stays Python."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import logging
import threading
import types
from collections.abc import Callable
from typing import Any

from torchkiln.common.collector import only_new_garbage
from torchkiln.common.timing import timed
from torchkiln.errors import ExportError
from torchkiln.frontend import dynamo_internals, torch_internals
from torchkiln.frontend.dynamo_internals import Backend, Frame, GraphBreak, TracedFrame, TraceOptions
from torchkiln.frontend.tracing import registry
from torchkiln.frontend.tracing.locations import is_users_file

_log = logging.getLogger(__name__)

# Past this many traces, calls of a function that fit none of them run as Python.
_MOST_TRACES_OF_AN_ENTRY = 16
_MOST_TRACES_OF_A_FRAME = 64  # Every layer of one class shares it.

_entry_numbers = itertools.count()


def _entry(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


Entry = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def new_entry() -> Entry:
    """A function that calls its first argument. Dynamo keeps traces, and what it learns from them, by code and name."""
    name = f"entry{next(_entry_numbers)}"
    return types.FunctionType(_entry.__code__.replace(co_name=name, co_qualname=name), globals())


def _is_entry(code: types.CodeType) -> bool:
    return code.co_filename == _entry.__code__.co_filename and code.co_name.startswith("entry")


class CallFails(Exception):
    """The trace of an entry ends in an exception, so the arguments are most likely wrong. Nothing has run yet."""


def users_line(found: GraphBreak) -> str | None:
    frames = [frame for frame in found.stack if is_users_file(frame.filename)] or found.stack
    return f"{frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else None


class _Call(threading.local):
    undo: list[Callable[[], None]] = []  # takes back what the running call has taught us; `run` sets it
    reason: str | None = None  # why the frame that is being traced had no trace that fits
    is_whole = True  # That frame is an entry, and has had no graph break so far.


class Frames:
    """`tell` is given each line that stays in Python, with the reason."""

    def __init__(self, backend: Backend, options: TraceOptions, tell: Callable[[str, str], None]) -> None:
        self._backend, self._options, self._tell = backend, options, tell
        self._refusal = "a product cannot be traced"
        if options.numbers_vary:
            self._refusal = "the model is not one graph, as fullgraph=True asks"
        self._hook = dynamo_internals.FrameHook(self._on_frame)
        self._traces: dict[types.CodeType, list[TracedFrame]] = collections.defaultdict(list)
        self._given_up: set[int] = set()  # ids of keys of `_traces`; equal code may belong to different functions
        self.tolerant: set[int] = set()  # ids of the code of entries that have seemed to fail, and did not
        self.current = _Call()

    def run(self, entry: Entry, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that raises leaves no trace behind, or else one bad argument would cut the model up for good."""
        outer, self.current.undo = self.current.undo, []
        try:
            return self._hook.run(entry, function, args, kwargs)
        except BaseException:
            for undo in self.current.undo:
                undo()
            raise
        finally:
            self.current.undo = outer

    def latest(self, entry: Entry) -> TracedFrame:
        return self._traces[entry.__code__][-1]

    def discard_all(self) -> None:
        """Traces hang on the code of the model's classes, which outlives the model."""
        for traced in itertools.chain.from_iterable(self._traces.values()):
            traced.discard()
        self._traces.clear()

    def _on_frame(self, frame: Frame, cache_entry: Any, frame_state: Any) -> Any:
        code = frame.f_code
        if id(code) in self._given_up:
            return dynamo_internals.run_as_python()
        if dynamo_internals.makes_a_mask(frame):
            return dynamo_internals.run_all_as_python()
        if not _is_entry(code) and not dynamo_internals.has_tensor_code(frame):
            return dynamo_internals.run_as_python(always=True)
        known = self._traces[code]
        place = f"{code.co_filename}:{code.co_firstlineno}: {code.co_name}"
        limit = _MOST_TRACES_OF_AN_ENTRY if _is_entry(code) else _MOST_TRACES_OF_A_FRAME
        if len(known) >= limit and self._options.numbers_vary and not self._options.whole:
            self._tell("the model's top" if _is_entry(code) else place, f"it has been traced {limit} times")
            return dynamo_internals.run_as_python()
        reason = self._hook.failed_guard(frame) if known else None
        if dynamo_internals.stance() == "fail_on_recompile":
            raise RuntimeError(forbidden(reason and _in_users_terms(reason)))
        self.current.reason = reason and _in_users_terms(reason)
        undo = self.current.undo
        with torch_internals.compile_lock(), only_new_garbage(), registry.our_shapes(), timed("Dynamo"):
            traced = self._trace((frame, cache_entry, frame_state), place)
        if traced is None:
            self._given_up.add(id(code))
            undo.append(lambda: self._given_up.discard(id(code)))
            return dynamo_internals.run_as_python()
        known.append(traced)
        if not self.current.is_whole:
            undo += traced.discard, lambda: known.remove(traced)
        return traced.answer

    def _trace(self, request: tuple[Frame, Any, Any], place: str) -> TracedFrame | None:
        code = request[0].f_code
        options = dataclasses.replace(self._options, blocks_repeat=_is_entry(code))
        if not _is_entry(code):  # Layers of one class differ in their integers, which are not to become symbols.
            options = dataclasses.replace(options, attributes_vary=False, varying_floats=())
        # Some of PyTorch's rules for shapes fail where a symbol may be 1.
        for attempt in dict.fromkeys([options, dataclasses.replace(options, ones_vary=False)]):
            breaks: list[GraphBreak] = []
            failure: Exception | None = None
            self.current.is_whole = _is_entry(code)

            def on_break(found: GraphBreak, breaks: list[GraphBreak] = breaks) -> None:
                breaks.append(found)
                self.current.is_whole = False

            try:
                traced = dynamo_internals.trace(request, self._backend, attempt, on_break)
            except Exception as error:
                traced, failure = None, error
                on_break(GraphBreak.of(error))
                _log.debug("Dynamo gives up %s", place, exc_info=True)
            if not breaks or not breaks[0].may_be_about_sizes:
                break
        if breaks and breaks[0].is_raised and _is_entry(code) and id(code) not in self.tolerant:
            raise CallFails
        if breaks and options.whole:
            where = f"\n  at {line}" if (line := users_line(breaks[0])) else ""
            raise ExportError(f"{self._refusal}: {breaks[0].reason}{where}") from failure
        for found in breaks[:1]:
            if not (line := users_line(found) or place).startswith("<eval_with_key>"):  # A refusal has named its line.
                self._tell(line, found.reason)
        return traced


def _in_users_terms(guard: str) -> str:
    return guard.replace("function.__self__", "self").replace("L['function'].__self__", "self")


def forbidden(reason: str | None) -> str:
    return f"Detected recompile when torch.compile stance is 'fail_on_recompile': {reason or 'a first call'}"
