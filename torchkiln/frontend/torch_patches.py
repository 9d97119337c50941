"""Every patch that we apply to PyTorch and torchvision, with the reason for each.

Each lasts for one capture or trace, which holds `compile_lock`. A new release of PyTorch is checked against this file.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import logging
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._decomp
import torch.export._trace
import torch.utils.checkpoint
from torch._library.fake_impl import FakeImplCtx
from torch._ops import OpOverload
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.passes.shape_prop import _extract_tensor_metadata as _tensor_record
from torch.utils import _config_module
from torch.utils._config_module import ConfigModule


def in_this_thread(own: Callable[..., Any], others: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `own` for the thread that makes it, and `others` for any other."""
    thread = threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        # Dynamo cannot trace `get_ident`, and traces only in the thread that holds the lock.
        is_own = torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread
        return (own if is_own else others)(*args, **kwargs)

    return chosen


def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Replaces a function or a method for this thread alone."""
    return mock.patch.object(owner, name, in_this_thread(replacement, getattr(owner, name)))


@contextlib.contextmanager
def default_generator_chosen_by(choose: Callable[[], torch.Generator | None]) -> Iterator[None]:
    """Whatever seeds, saves or restores PyTorch's generator from Python gets the chosen one, if there is one."""
    shared, missing = torch.default_generator, torch.__getattr__

    class Chosen:
        def __getattr__(self, name: str) -> Any:
            return getattr(choose() or shared, name)

    def look_up(name: str) -> Any:
        return choose() or shared if name == "default_generator" else missing(name)

    with (
        mock.patch.object(torch.random, "default_generator", Chosen()),
        mock.patch.object(torch, "__getattr__", look_up),
    ):
        del torch.default_generator  # Python then asks the module's __getattr__.
        try:
            yield
        finally:
            torch.default_generator = shared


@contextlib.contextmanager
def composites_defined_as(definitions: Mapping[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """PyTorch's own definition of a composite op runs before any table of decompositions is asked."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for op, definition in definitions.items():
            used = [keys.CompositeImplicitAutograd, *(k for k in (keys.Autograd, keys.Meta) if k in op.py_kernels)]
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, dict.fromkeys(used, definition)))
            op._dispatch_cache.clear()
        stack.enter_context(mock.patch.dict(torch._decomp.decomposition_table, definitions))
        yield


def shape_rules(rules: Mapping[OpOverload, Callable[..., Any]]) -> contextlib.AbstractContextManager[Any]:
    """`register_fake` refuses an ATen op. A rule takes the fake mode, the op and its arguments."""
    return mock.patch.dict(fake_impls.op_implementations_dict, rules)


def fake_results_from(answer: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """`answer` gets the fake mode, an op, its arguments, and PyTorch's own way, with or without its cache."""
    original = FakeTensorMode._cached_dispatch_impl

    def dispatch(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def usual(is_cached: bool = True) -> Any:
            return (original if is_cached else FakeTensorMode._dispatch_impl)(mode, op, types, args, kwargs)

        is_plain = isinstance(op, OpOverload) and args and not mode.propagate_real_tensors
        return answer(mode, op, args, kwargs, usual) if is_plain else usual()

    return patched(FakeTensorMode, "_cached_dispatch_impl", dispatch)


def size_arithmetic_remembered() -> contextlib.AbstractContextManager[Any]:
    """Each fake tensor works out the same few products and comparisons of symbolic sizes, at 30 microseconds each."""

    def remembering(name: str) -> Callable[[SymNode, SymNode], SymNode]:
        original = getattr(SymNode, name)

        def method(a: SymNode, b: SymNode) -> SymNode:
            is_known = type(b) is SymNode and type(a._hint) in (int, bool) and type(b._hint) in (int, bool)
            if not is_known or isinstance(proxy_tensor.get_proxy_mode(), proxy_tensor.ProxyTorchDispatchMode):
                return original(a, b)
            key = name, a._expr, b._expr, a._hint, b._hint, a.shape_env._replacements_version_counter
            if (found := results.get(key)) is None or found["shape_env"] is not a.shape_env:
                found = results[key] = dict(vars(original(a, b)))
            result = object.__new__(SymNode)  # A trace tells sizes apart by their identity.
            result.__dict__ = found.copy()
            return result

        return method

    results: dict[Any, dict[str, Any]] = {}
    names = ("add", "sub", "mul", "int_floordiv", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "sym_max")
    methods: dict[str, Any] = {f"_{name}": remembering(f"_{name}") for name in names}
    return mock.patch.multiple(SymNode, **methods)


def without_layout_records() -> contextlib.AbstractContextManager[Any]:
    """torch.export asks each result whether it is contiguous in three formats, for a record that nothing reads."""
    return patched(
        proxy_tensor, "_extract_tensor_metadata", functools.partial(_tensor_record, include_contiguity=False)
    )


def code_written_once() -> contextlib.AbstractContextManager[Any]:
    """torch.export writes a graph's Python code again after each of its passes."""
    return _use_lazy_graph_module(True)


@contextlib.contextmanager
def registering_quickly() -> Iterator[None]:
    """To note who registers an op's shapes, PyTorch looks through all loaded modules, for 0.1 s."""
    with (
        patched(torch._library.utils, "get_source", lambda _: "torchkiln"),
        patched(inspect, "getmodule", lambda *_: None),
    ):
        yield


def settings_read_quickly() -> contextlib.AbstractContextManager[Any]:
    """A trace reads PyTorch's settings some 100,000 times, and each read asks for aliases, variables and knobs."""
    original, unset = ConfigModule.__getattr__, _config_module._UNSET_SENTINEL

    @functools.cache
    def plain_entry(module: ConfigModule, name: str) -> Any:
        original(module, name)  # which warns or raises, if it is to
        entry = module._config[name]
        is_plain = entry.env_value_force is entry.env_value_default is unset and not (entry.alias or entry.justknob)
        return entry if is_plain and isinstance(entry.default, bool | int | str | None) else None

    def read(module: ConfigModule, name: str) -> Any:
        if (entry := plain_entry(module, name)) is None or entry.hide:
            return original(module, name)
        return entry.default if (value := entry.user_override.get()) is unset else value

    return mock.patch.object(ConfigModule, "__getattr__", read)


masked_select_shapes = fake_impls.masked_select  # PyTorch's rule, which ours corrects


def data_dependent_sizes_from_zero() -> contextlib.AbstractContextManager[Any]:
    """Older custom ops, such as torchvision's nms, declare by default that a size is at least 2, which is not so."""
    return mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size)


def flex_attention_with_parameters() -> contextlib.AbstractContextManager[Any]:
    """On a CPU it refuses whatever requires a gradient, as all that follows a parameter does during a trace."""
    return patched(importlib.import_module("torch.nn.attention.flex_attention"), "_validate_device", lambda *_: None)


@contextlib.contextmanager
def recording_lines(find_line: Callable[[], str | None]) -> Iterator[None]:
    """torch.export formats the whole stack for each node, and then keeps only frames of methods named forward."""
    original = torch.fx.proxy.TracerBase.create_node

    def create_node(*args: Any, **kwargs: Any) -> torch.fx.Node:
        node = original(*args, **kwargs)
        if not node.stack_trace and (line := find_line()):
            node.stack_trace = line
        return node

    with mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True):
        with patched(torch.fx.proxy.TracerBase, "create_node", create_node):
            yield


def deciding_size_tests(
    decide: Callable[[torch.SymBool, Callable[[torch.SymBool], bool], Any], bool],
) -> contextlib.AbstractContextManager[Any]:
    """No hook sees a test of sizes that PyTorch can answer. `decide` also gets PyTorch's way and the caller's frame."""
    original = torch.SymBool.__bool__
    return patched(torch.SymBool, "__bool__", lambda test: decide(test, original, sys._getframe(2)))


@contextlib.contextmanager
def autograd_functions_replaced(replace: Callable[[Any], Callable[..., Any] | None]) -> Iterator[None]:
    """Gives each torch.autograd.Function, even a later one, the `forward` that `replace` returns for its class.

    torch.export traces through them and drops their `backward`. `apply` is often bound before the export.
    """

    def subclasses(cls: Any) -> Iterator[type]:
        for subclass in cls.__subclasses__():
            yield subclass
            yield from subclasses(subclass)

    with contextlib.ExitStack() as stack:

        def intercept(cls: Any) -> None:
            if (forward := replace(cls)) is not None:
                chosen = functools.wraps(forward)(in_this_thread(forward, cls.forward))
                stack.enter_context(mock.patch.object(cls, "forward", staticmethod(chosen)))

        for cls in set(subclasses(torch.autograd.Function)):
            intercept(cls)
        stack.enter_context(mock.patch.object(torch.autograd.Function, "__init_subclass__", classmethod(intercept)))
        yield


def gradient_hooks_replaced(register: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """torch.export drops a hook that the model puts on a tensor's gradient, without a word."""
    return patched(torch.Tensor, "register_hook", register)


@contextlib.contextmanager
def checkpoints_exported_in(region: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """torch.export keeps no trace of `torch.utils.checkpoint`, and that name is mostly bound before the export."""
    module = torch.utils.checkpoint
    hooks, apply = module._checkpoint_hook, module.CheckpointFunction.apply

    def around(*args: Any, **kwargs: Any) -> Any:
        return region() if torch.compiler.is_exporting() else hooks(*args, **kwargs)

    def reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if not torch.compiler.is_exporting():
            return apply(function, preserve_rng_state, *args)
        with region():
            return function(*args)

    with patched(module, "_checkpoint_hook", around), patched(module.CheckpointFunction, "apply", reentrant):
        yield


def math_functions_replaced(
    names: Sequence[str], replace: Callable[[str, Callable[..., float]], Callable[..., Any]]
) -> contextlib.AbstractContextManager[Any]:
    """Optimizers call `math.sqrt` on numbers that we trace, and `math` has no hook for other types."""
    functions: dict[str, Any] = {
        name: in_this_thread(replace(name, getattr(math, name)), getattr(math, name)) for name in names
    }
    return mock.patch.multiple(math, **functions)


@contextlib.contextmanager
def observing_comparisons(observe: Callable[[Callable[..., Any], tuple[Any, ...], Any], None]) -> Iterator[None]:
    """`size == 0` is False before anyone can ask. `observe` gets the operator, its operands and the caller's frame."""

    def observed(name: str, compare: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(torch.SymInt, name)

        def method(*operands: Any) -> Any:
            observe(compare, operands, sys._getframe(2))
            return original(*operands)

        return in_this_thread(method, original)

    tests = {f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    tests["__bool__"] = lambda size: size != 0
    methods: dict[str, Any] = {name: observed(name, test) for name, test in tests.items()}
    with mock.patch.multiple(torch.SymInt, **methods):
        yield


def module_calls_through(call: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """`call` gets PyTorch's way to run a module with its hooks, the module, and the arguments."""
    original = torch.nn.Module._call_impl

    def call_impl(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(module, *args, **kwargs)
        return call(original, module, *args, **kwargs)

    return patched(torch.nn.Module, "_call_impl", call_impl)


def module_attributes_noted(note: Callable[[str], None]) -> contextlib.AbstractContextManager[Any]:
    """`note` gets the name of each attribute that is read from any module."""

    def look_up(module: torch.nn.Module, name: str) -> Any:
        note(name)
        return super(torch.nn.Module, module).__getattribute__(name)

    return mock.patch.object(torch.nn.Module, "__getattribute__", look_up)


def buffer_assignments_ignored() -> contextlib.AbstractContextManager[Any]:
    """torch.export follows those of the top module alone, and gets an exchange of two wrong. We follow them all."""
    return mock.patch.object(torch.export._trace, "register_buffer_assignment_hook", lambda *_: None)


@contextlib.contextmanager
def inference_mode_as_no_grad() -> Iterator[None]:
    """A trace records `no_grad`, but not `inference_mode`."""

    def enter(context: Any) -> None:
        context.as_grad_mode = torch.set_grad_enabled(not context.mode)

    def leave(context: Any, *failure: Any) -> None:
        context.as_grad_mode.__exit__(*failure)

    with patched(torch.inference_mode, "__enter__", enter), patched(torch.inference_mode, "__exit__", leave):
        yield


@contextlib.contextmanager
def quiet_failures() -> Iterator[None]:
    """A failing torch.export prints its graph so far, and logs the traceback that it then raises."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.export._trace, "print", lambda *_, **__: None, create=True))
        for name in (
            "_subclasses.fake_tensor",
            "export._trace",
            "fx.experimental.recording",
            "fx.experimental.symbolic_shapes",
        ):
            stack.enter_context(mock.patch.object(logging.getLogger(f"torch.{name}"), "disabled", True))
        yield


def globals_added(scope: dict[str, Any], names: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Hides builtins from one module's code. Python lets `len` and `int` return nothing but its own numbers."""
    stack = contextlib.ExitStack()
    for name in names.keys() - scope.keys():
        scope[name] = names[name]
        stack.callback(scope.pop, name, None)
    return stack


@contextlib.contextmanager
def torchvision_replaced(builtins: Mapping[str, Any], **replacements: Callable[..., Any]) -> Iterator[None]:
    """Each replacement gets the original first. It is helpers that are patched, as users bind the public names."""
    places = [
        ("ops.boxes", "_batched_nms_coordinate_trick", "nms_by_class"),
        ("ops.boxes", "_batched_nms_vanilla", "nms_by_class"),
        ("transforms.functional", "_compute_resized_output_size", "resized_size"),
        ("transforms.v2.functional._geometry", "__compute_resized_output_size", "resized_size"),
        ("transforms._functional_tensor", "crop", "crop"),
        ("models.detection.transform", "_resize_image_and_masks", "detector_resize"),
    ]

    def replacing(original: Callable[..., Any], name: str) -> Callable[..., Any]:
        return in_this_thread(functools.partial(replacements[name], original), original)

    owners = [(sys.modules.get(f"torchvision.{module}"), attribute, name) for module, attribute, name in places]
    detection = sys.modules["torchvision.models.detection"]
    owners += [
        (detection._utils.BoxCoder, "decode", "decode"),
        (detection.ssd.SSD, "postprocess_detections", "ssd_detections"),
        (detection.transform.GeneralizedRCNNTransform, "batch_images", "detector_batch"),
    ]
    with contextlib.ExitStack() as stack:
        for owner, attribute, name in owners:
            if hasattr(owner, attribute):
                stack.enter_context(mock.patch.object(owner, attribute, replacing(getattr(owner, attribute), name)))
        if second := sys.modules.get("torchvision.transforms.v2.functional"):
            kernels = second._utils._KERNEL_REGISTRY[second.center_crop]
            stack.enter_context(
                mock.patch.dict(kernels, {torch.Tensor: replacing(kernels[torch.Tensor], "center_crop")})
            )
        for module in ("transforms.functional", "ops.poolers", "models.detection.transform"):
            stack.enter_context(globals_added(vars(sys.modules[f"torchvision.{module}"]), builtins))
        yield
