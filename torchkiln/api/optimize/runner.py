"""Runs a model's methods: traced graphs go to the dispatcher, and the Python between them is watched for products."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchkiln.api.backend import compile_graph
from torchkiln.api.jit.settings import Settings
from torchkiln.api.optimize import dense, scripts
from torchkiln.api.optimize.frames import CallFails, Entry, Frames, forbidden, new_entry
from torchkiln.common.progress import step
from torchkiln.errors import ExportError, UnsupportedError
from torchkiln.frontend import dynamo_internals
from torchkiln.frontend.dynamo_internals import TraceOptions, example
from torchkiln.frontend.tracing.graph import Location
from torchkiln.frontend.tracing.locations import node_location

# Between two breaks, fewer ops than this with no product among them take less time in eager than a compiled call does.
_FEW_OPS = 24


class _Thread(threading.local):
    title = "a model"  # the method that is running


class Runner:
    """One for each result of `optimize`. It holds no reference to the model."""

    def __init__(self, options: dict[str, Any], threads: int | None, fullgraph: bool) -> None:
        self._arguments = options, threads, fullgraph
        self.settings = Settings(options, threads, freeze=True, substitute=None if fullgraph else self._substitute)
        scripts.intercept_calls()
        self._thread = _Thread()
        self._told: set[str] = set()
        usual = TraceOptions(whole=fullgraph, attributes_vary=True, unseen_mode=dense.DenseCalls)
        self._frames = Frames(self._compile, dataclasses.replace(usual, varying_floats=("args", "kwargs")), self.tell)
        self._single_ops = Frames(self._compile_single_op, TraceOptions(whole=True, numbers_vary=False), self.tell)
        self._single_op_entries: dict[Callable[..., Any], Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, self._arguments

    def close(self) -> None:
        self._frames.discard_all()
        self._single_ops.discard_all()
        self.settings.programs.clear()

    def tell(self, line: str, reason: str) -> None:
        if line not in self._told:
            self._told.add(line)
            print(f"torchkiln: stays in Python ({reason}): {line}", file=sys.stderr)

    def compiling(self, reason: str | None, title: str | None = None) -> contextlib.AbstractContextManager[None]:
        if dynamo_internals.stance() == "fail_on_recompile":
            raise RuntimeError(forbidden(reason))
        return step(f"torchkiln: compiling {title or self._thread.title} ({reason or 'first call'})")

    @contextlib.contextmanager
    def watching(self, title: str) -> Iterator[None]:
        """Within it, each dense op that Python calls is compiled on its own."""
        outer = self._thread.title, dense.thread.run_compiled
        is_active = any(type(mode) is dense.DenseCalls for mode in dynamo_internals.function_modes())
        self._thread.title, dense.thread.run_compiled = title, self.run_single_op
        try:
            with contextlib.nullcontext() if is_active else dense.DenseCalls():
                yield
        finally:
            self._thread.title, dense.thread.run_compiled = outer

    def run_traced(
        self, entry: Entry, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return _run(self._frames, entry, function, args, kwargs)

    def run_single_op(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entry = self._single_op_entries.get(function) or self._single_op_entries.setdefault(function, new_entry())
        if isinstance(function, type(torch.Tensor.matmul)) or function in vars(torch.Tensor).values():
            function, args = _call_method, (function.__name__, *args)
        with dynamo_internals.without_function_modes():
            return _run(self._single_ops, entry, function, args, kwargs)

    def _compile(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        ops = [node for node in module.graph.nodes if node.op.startswith("call") and torch.is_tensor(example(node))]
        is_plain = not any(dense.is_dense(node.target) or node.op == "get_attr" for node in module.graph.nodes)
        if not self._frames.current.is_whole and len(ops) < _FEW_OPS and is_plain:
            return module.forward
        traced_for = self._frames.current.reason
        compiling = lambda reason: self.compiling(reason or traced_for)  # noqa: E731
        return compile_graph(module, inputs, dataclasses.replace(self.settings, compiling=compiling))

    def _compile_single_op(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiling = lambda reason: self.compiling(reason or "a product that Python calls")  # noqa: E731
        return compile_graph(module, inputs, dataclasses.replace(self.settings, compiling=compiling, substitute=None))

    def _substitute(self, module: GraphModule, refusal: ExportError | UnsupportedError) -> Callable[..., Any]:
        """The lines that the compiler has refused stay in Python, and the rest is traced again around them."""
        lines = {each.source: f"{each.op}: {each.reason}" for each in getattr(refusal, "refusals", ())}
        for line, reason in lines.items() or [(self._thread.title, str(refusal).split("\n")[0])]:
            self.tell(line, reason)
        refused = [node for node in module.graph.nodes if _is_refused(node, lines)]
        if not refused:
            return functools.partial(self._run_as_python, module)
        for node in refused:
            node.target = _as_python(node)
            node.op = "call_function"
        module.recompile()
        entry = new_entry()
        return lambda *inputs: self.run_traced(entry, module.forward, inputs, {})

    def _run_as_python(self, module: GraphModule, *inputs: Any) -> Any:
        with self.watching(self._thread.title):  # A backward pass comes here from outside the model.
            return module.forward(*inputs)


def _run(
    frames: Frames, entry: Entry, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    try:
        return frames.run(entry, function, args, kwargs)
    except CallFails:
        pass
    # PyTorch's own error says best what is wrong, and comes at once.
    outer, dense.thread.run_compiled = dense.thread.run_compiled, None
    try:
        result = function(*args, **kwargs)
    finally:
        dense.thread.run_compiled = outer
    frames.tolerant.add(id(entry.__code__))
    print(
        "torchkiln: this one call ran in eager, because its trace raised an error that eager does not", file=sys.stderr
    )
    return result


def _call_method(name: str, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _is_refused(node: Node, lines: dict[str, str]) -> bool:
    """The compiler names a line, on which a product may stand as well."""
    is_op = node.op in ("call_function", "call_method") and not isinstance(example(node), torch.SymInt)
    return is_op and str(node_location(node, Location())) in lines and not dense.is_dense(node.target)


def _as_python(node: Node) -> Callable[..., Any]:
    function = functools.partial(_call_method, node.target) if node.op == "call_method" else node.target

    @dynamo_internals.between_graphs
    def in_python(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return in_python
