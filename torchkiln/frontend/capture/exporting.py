"""Gets an ExportedProgram from a model, and explains what went wrong if there is none."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import math
import re
import site
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.capture import attributes, containers
from torchkiln.frontend.torch_internals import OpOverload, pytree, storage_id
from torchkiln.frontend.tracing.registry import our_composites
from torchkiln.frontend.tracing.replay import is_users_file
from torchkiln.frontend.tracing.structure import POSITIONAL
from torchkiln.frontend.tracing.symbols import assume, set_example

_WEIGHTED = re.compile("linear$|conv|mm$|matmul|mv$|dot|einsum|_norm$|lstm|gru|rnn|prelu")


class _FunctionModule(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def with_forward(root: torch.nn.Module, function: Callable[..., Any]) -> torch.nn.Module:
    """A module that shares all of `root`'s members under their own names, and whose forward is `function`."""

    def forward(_self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return function(root, *args, **kwargs)

    forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    twin = type(type(root).__name__, (torch.nn.Module,), {"forward": forward})()
    torch_internals.share_members(root, twin)
    return twin


@our_composites()
def capture_program(
    model: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    strict: bool,
    *,
    verify: bool = True,
    gradients: bool = False,
) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if args or kwargs or dynamic_shapes:
            raise ExportError("an ExportedProgram already has its arguments and shapes; give none with it")
        _restore_guards(model)
        _restore_least_sizes(model)
        return model
    if isinstance(model, torch.jit.ScriptModule):
        raise ExportError("a TorchScript module cannot be exported; give the nn.Module that it was made from")
    if not isinstance(model, torch.nn.Module):
        if not inspect.isroutine(model):
            raise ExportError(f"expected an nn.Module, a function or an ExportedProgram, got {describe(model)}")
        if inspect.ismethod(model) and isinstance(model.__self__, torch.nn.Module):
            model = with_forward(model.__self__, model.__func__)
        else:
            model = _FunctionModule(model)
    model = torch_internals.uncompiled(model)
    args, kwargs = _examples(model, args, kwargs)
    assigned: list[attributes.Name] = []
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")  # RNNs refresh this list.
            if any(each.is_inference() for each in model.parameters()):
                stack.enter_context(torch.inference_mode())
            args, kwargs = packed = _distinct((args, kwargs))
            if not strict:
                assigned = stack.enter_context(attributes.watching(model))
                packed = _distinct(containers.pack(packed, keep_registered=dynamic_shapes is not None))
                stack.enter_context(containers.packed_calls(model))
                stack.enter_context(torch_internals.recording_frames(_users_frame))
                stack.enter_context(torch_internals.deciding_size_tests(_record_size_test))
            enlarged = _enlarged(model, packed[0], packed[1], dynamic_shapes)
            program = torch.export.export(model, *enlarged, dynamic_shapes=dynamic_shapes, strict=strict)
    except ExportError:
        raise
    except Exception as error:
        raise _explain(error, model, args, kwargs) from error
    if any(map(_mixes_dtypes, program.graph.nodes)) and (failure := _eager_failure(model, args, kwargs)):
        raise ExportError(_misfit(model, args, kwargs, f"{failure}{_where(failure)}")) from failure
    _tune_for_given_sizes(program, packed)
    if assigned and verify:
        attributes.refuse_hidden_state(model, args, kwargs, assigned)
    parameters = inspect.signature(model.forward).parameters.values()
    program.graph_module.meta[POSITIONAL] = [
        each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    return program


def _mixes_dtypes(node: torch.fx.Node) -> bool:
    """Eager refuses mixed dtypes in layers with weights, where tracing often lets them pass."""
    if not isinstance(node.target, OpOverload) or not _WEIGHTED.search(torch_internals.base_name(node.target)):
        return False
    examples = [operand.meta.get("val") for operand in node.all_input_nodes]
    return len({example.dtype for example in examples if isinstance(example, torch.Tensor)} - {torch.bool}) > 1


def _user_inputs(program: ExportedProgram) -> list[Any]:
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]


def _restore_guards(program: ExportedProgram) -> None:
    """A program that was loaded from a file has its guards only as Python code."""
    examples = _user_inputs(program)
    fake_mode = torch_internals.detect_fake_mode(examples)
    if not torch_internals.saved_guards(program) or (fake_mode and fake_mode.shape_env and fake_mode.shape_env.guards):
        return
    args, kwargs = pytree.tree_unflatten(examples, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    scope = {"flat_args": examples, "args": args, "kwargs": kwargs, **dict(zip(names, args, strict=False)), **kwargs}
    functions = {**SYMPY_INTERP, "math": math, "inf": math.inf, "min": torch.sym_min, "max": torch.sym_max}
    for code in torch_internals.saved_guards(program):
        try:
            condition = eval(code, {**functions, "L": scope})
        except (LookupError, NameError, AttributeError, TypeError):
            condition = False
        if condition is False:
            raise ExportError(f"the saved program's guard {code} cannot be restored; export the nn.Module instead")
        assume(condition)


def _restore_least_sizes(program: ExportedProgram) -> None:
    """Loading forgets that sizes were traced as at least 2. Each test of a stride would then rule out a size of 1."""
    for example in _user_inputs(program):
        for size in example.shape if isinstance(example, torch.Tensor) else ():
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and (size.node.hint or 0) >= 2:
                torch_internals.assume_at_least(size, 2)


def _examples(model: torch.nn.Module, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, torch.Tensor | np.ndarray):
        raise ExportError(f"args must be a tuple of arguments, but it is a bare {describe(args)}; write args=(x,)")
    if not isinstance(args, tuple | list | None):
        raise ExportError(f"args must be a tuple of arguments, got {describe(args)}")
    if not isinstance(kwargs, Mapping | None):
        raise ExportError(f"kwargs must be a dict of arguments, got {describe(kwargs)}")
    args, kwargs = tuple(args or ()), dict(kwargs or {})
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise ExportError(_misfit(model, args, kwargs, str(error))) from None
    return args, kwargs


def _distinct(examples: Any) -> Any:
    """torch.export takes one tensor that is given twice for one argument, whatever later calls pass."""
    seen: set[int] = set()

    def own(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf.item()
        if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
            return leaf
        storage = storage_id(leaf)
        is_shared = storage in seen or torch_internals.is_view(leaf)
        seen.add(storage)
        return leaf.detach().clone() if is_shared or leaf.requires_grad or leaf.is_inference() else leaf

    return pytree.tree_map(own, examples)


def _enlarged(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """torch.export cannot vary a size that is 1 in the example, as a batch often is, so such a size is made 2."""

    def enlarge(example: Any, spec: Any) -> Any:
        if not isinstance(spec, dict | tuple | list):
            return example
        specs = spec if isinstance(spec, dict) else dict(enumerate(spec))
        if isinstance(example, torch.Tensor):
            for axis, size in specs.items():
                must_vary = type(size) is Dim or getattr(size, "type", None) is Dim.DYNAMIC.type
                if must_vary and axis in range(-example.dim(), example.dim()) and example.shape[axis] == 1:
                    example = torch.cat([example, example], axis)
        elif type(example) is dict:
            example = {key: enlarge(item, specs.get(key)) for key, item in example.items()}
        elif type(example) in (tuple, list):
            example = type(example)(enlarge(item, specs.get(index)) for index, item in enumerate(example))
        return example

    if not isinstance(dynamic_shapes, dict | tuple | list):
        return args, kwargs
    bound = inspect.signature(model.forward).bind(*args, **kwargs)
    specs = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(bound.arguments, dynamic_shapes))
    bound.arguments.update(enlarge(dict(bound.arguments), specs))
    given = dict(zip(inspect.signature(model.forward).parameters, bound.args)) | bound.kwargs
    return bound.args[: len(args)], {name: given[name] for name in kwargs}


def _tune_for_given_sizes(program: ExportedProgram, examples: Any) -> None:
    for traced, given in zip(_user_inputs(program), pytree.tree_leaves(examples), strict=False):
        if isinstance(traced, torch.Tensor) and isinstance(given, torch.Tensor):
            for size, number in zip(traced.shape, given.shape, strict=False):
                set_example(size, number)


def _users_frame(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    start = max((index for index, frame in enumerate(frames) if frame.filename == __file__), default=-1)
    kept = [frame for frame in frames[start + 1 :] if is_users_file(frame.filename)]
    return [frame for frame in kept if not frame.filename.endswith("contextlib.py")][-1:]


def _record_size_test(condition: torch.SymBool, decide: Callable[[torch.SymBool], bool], caller: Any) -> bool:
    """torch.export answers `if size == 1` with False and keeps no guard, which would give wrong results at size 1.

    Installed libraries are trusted to make such tests only as shortcuts.
    """
    outcome = decide(condition)
    file = caller.f_code.co_filename
    if is_users_file(file) and not file.startswith(tuple(site.getsitepackages())):
        assume(condition, outcome)
    return outcome


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, bool | int | float | str | type | None) else type(value).__name__


def _misfit(model: torch.nn.Module, args: Any, kwargs: Any, reason: str) -> str:
    given = [*map(describe, args), *(f"{name}={describe(value)}" for name, value in kwargs.items())]
    name = model.forward.__name__ if isinstance(model, _FunctionModule) else type(model).__name__
    return f"the example arguments do not fit {name}: {reason}\n  given: {', '.join(given) or 'no arguments'}"


def _where(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    frames = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


def _eager_failure(model: torch.nn.Module, args: Any, kwargs: Any) -> Exception | None:
    """Runs the model on copies of all that it might change."""
    try:
        model, args, kwargs = copy.deepcopy((model, args, kwargs))
    except Exception:  # Then there is no safe way to tell.
        return None
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model(*args, **kwargs)
    except Exception as error:
        return error
    return None


def _explain(error: Exception, model: torch.nn.Module, args: Any, kwargs: Any) -> ExportError:
    if (failure := _eager_failure(model, args, kwargs)) is not None:
        return ExportError(_misfit(model, args, kwargs, f"{failure}{_where(failure)}"))
    reason = "\n".join(str(error).strip().split("\n")[:12])
    if "DataDependent" in type(error).__name__:
        reason = (
            "Python code branches on, or needs the value of, a tensor's data. Use torch.cond, torch.while_loop or "
            f"torch.where, or state what is known with torch._check. ({reason.splitlines()[0]})"
        )
    return ExportError(f"torch.export cannot capture the model, which does run in eager: {reason}{_where(error)}")
