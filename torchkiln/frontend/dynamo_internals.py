"""Every private name of TorchDynamo and AOTAutograd that we use, and every patch of them, with the reason for each.

Tested with torch 2.14. A patch whose target is gone raises, so that no release loses a guard in silence.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import random
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar
from unittest import mock

import torch
import torch._dynamo
from torch._C._dynamo import eval_frame as hook
from torch._C._dynamo.guards import dict_version
from torch._dynamo import convert_frame, eval_frame, exc, guards, pgo, symbolic_convert, trace_rules, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.mutation_guard import install_generation_tagging_init
from torch._dynamo.source import TensorProperty, TensorPropertySource, TypeDictSource
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import builder, functions, torch_function, user_defined
from torch.export._trace import _ignore_backend_decomps
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import DimDynamic

from torchkiln.frontend import quick_shapes, torch_internals

__all__ = ["dict_version"]  # It changes whenever the dict does.

Function = TypeVar("Function", bound=Callable[..., Any])
Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
Frame: TypeAlias = hook._PyInterpreterFrame

# Frames


def never_traced(function: Function) -> Function:
    """Dynamo makes no graph of a call to `function`, nor of the calls within, unless it is tracing the caller."""
    hook.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def between_graphs(function: Function) -> Function:
    """As `never_traced`, and a traced caller ends its graph there. It costs less than `torch.compiler.disable`."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return never_traced(function)


def stance() -> str:
    """What `torch.compiler.set_stance` was last given. An export in another thread does not count."""
    return eval_frame._stance.stance


def is_being_traced() -> bool:
    """Whether this thread computes on tensors without data."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def has_tensor_code(frame: Frame) -> bool:
    """Dynamo would look at this frame. It leaves alone most of PyTorch, the standard library and generators."""
    code = frame.f_code
    if trace_rules.check(code, frame=frame) or convert_frame.is_generator(code) or code in convert_frame.output_codes:
        return False
    return convert_frame.has_tensor_in_frame(frame)


def run_as_python(always: bool = False) -> ConvertFrameReturn:
    """A frame hook's answer. The calls within the frame still come to the hook."""
    return ConvertFrameReturn(apply_to_code=always)


_regions = itertools.count(1 << 40)  # clear of the numbers that torch.compile gives out


class FrameHook:
    """Sends each Python frame that has no compiled code yet to `on_frame`. What it compiles serves this hook alone."""

    def __init__(self, on_frame: Callable[[Frame, Any, Any], ConvertFrameReturn]) -> None:
        self._on_frame, self._region = on_frame, next(_regions)
        eval_frame.TorchPatcher.patch()
        install_generation_tagging_init()

    def __call__(self, frame: Frame, cache_entry: Any, frame_state: Any) -> ConvertFrameReturn:
        try:
            return self._on_frame(frame, cache_entry, frame_state)
        finally:
            _skip_next_rewind()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        region, outer = hook.set_eval_frame_isolate_recompiles_id(self._region), hook.set_eval_frame(self)
        try:
            return function(*args)
        finally:
            hook.set_eval_frame(outer)
            hook.set_eval_frame_isolate_recompiles_id(region)

    def failed_guard(self, frame: Frame) -> str | None:
        """Why the frame's latest compiled code does not fit this call."""
        entries = hook._get_cache_entries_for_region(frame.f_code, self._region)[:1]
        reasons = guards.get_and_maybe_log_recompilation_reasons(entries, frame, self, skip_logging=True)
        return reasons[0].split("\n")[0].partition(": ")[2].partition("  #")[0].strip() if reasons else None


_rewinding: set[int] = set()
_set_random_state = random.setstate


def _skip_next_rewind() -> None:
    """Dynamo's C++ rewinds Python's generator after each frame hook, which would repeat other threads' numbers."""
    _rewinding.add(threading.get_ident())
    random.setstate = _set_random_state_unless_rewinding


@never_traced
def _set_random_state_unless_rewinding(state: Any) -> None:
    if threading.get_ident() not in _rewinding:
        return _set_random_state(state)
    _rewinding.remove(threading.get_ident())
    if not _rewinding:
        random.setstate = _set_random_state


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    """Python that Dynamo cannot trace."""

    reason: str
    stack: Sequence[traceback.FrameSummary]
    is_raised: bool  # The code raises an exception here, or an op refuses its operands.
    may_be_about_sizes: bool  # With other symbols for sizes, the code might be traced.

    @staticmethod
    def of(error: BaseException) -> GraphBreak:
        reason = getattr(error, "gb_type", None) or str(error).strip().split("\n")[0]
        is_raised = isinstance(error, exc.TorchRuntimeError) or reason in _RAISED
        is_known = isinstance(error, exc.Unsupported) and not is_raised
        return GraphBreak(reason, getattr(error, "real_stack", None) or (), is_raised, not is_known)


_RAISED = ("Observed exception", "RuntimeError when making fake tensor call")


class TracedFrame:
    """A frame's compiled code, with the guards under which it holds."""

    def __init__(self, answer: ConvertFrameReturn) -> None:
        self.answer = answer

    @property
    def changed_objects(self) -> tuple[str, ...]:
        """Expressions for the Python objects that the code changes."""
        return convert_frame.get_compiled_code_side_effects(self.answer.guarded_code.code) or ()

    def discard(self) -> None:
        manager = self.answer.guarded_code.guard_manager
        if manager.cache_entry is not None and manager.extra_state is not None:
            manager.extra_state.invalidate(manager.cache_entry, guards.DeletedGuardManagerWrapper("discarded"))


@dataclasses.dataclass(frozen=True)
class TraceOptions:
    whole: bool = False  # A graph break is an error.
    sizes_vary: bool = True  # All sizes of all tensors but weights are symbols.
    ones_vary: bool = True  # So is a batch of one, and a symbol may stand for 1.
    numbers_vary: bool = True  # A number becomes a symbol once it has changed.
    attributes_vary: bool = False  # So does a module's integer attribute.
    varying_floats: tuple[str, ...] = ()  # The floats in these local variables are symbols from the start.
    unseen_mode: type | None = None  # a torch function mode that changes no result, and is not traced


# Dynamo's defaults trade these guards for speed, and give up after a few compiles. We keep our own count.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
    "allow_rnn": True,
    "use_numpy_random_stream": True,
    "side_effect_replay_policy": "silent",
    "run_gc_after_compile": False,
    "log_compilation_metrics": False,
    "record_runtime_overhead": False,
}


def trace(
    request: tuple[Frame, Any, Any], backend: Backend, options: TraceOptions, on_break: Callable[[GraphBreak], None]
) -> TracedFrame | None:
    """Traces the frame that a hook was asked about. None if there is nothing in it to compile.

    Raises what Dynamo does if it has to give the whole frame up.
    """
    settings = {
        "allow_unspec_int_on_nn_module": options.attributes_vary,
        "specialize_int": not options.numbers_vary,
        "specialize_float": not options.numbers_vary,
        "automatic_dynamic_shapes": options.numbers_vary,
    }

    def log_graph_break(_translator: Any, _code_options: Any, reason: str, exc: BaseException) -> None:
        on_break(GraphBreak.of(exc))

    convert = convert_frame.convert_frame_assert(backend, one_graph=options.whole)
    with contextlib.ExitStack() as stack:
        stack.enter_context(convert_frame.compile_lock)
        stack.enter_context(torch_internals.quiet_failures())
        stack.enter_context(_ignore_backend_decomps())  # A choice among eager's kernels would guard the batch size.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # A trace draws nothing that counts, and a rewind after it would repeat other threads' numbers.
        stack.enter_context(torch_internals.patched(torch.random, "set_rng_state", lambda _: None))
        stack.enter_context(_wrapping(user_defined, "call_random_fn", _without_drawing))
        stack.enter_context(torch._dynamo.config.patch(_SETTINGS | settings))
        stack.enter_context(shape_config.patch(backed_size_oblivious=options.sizes_vary and options.ones_vary))
        stack.enter_context(
            mock.patch.object(symbolic_convert.InstructionTranslatorBase, "log_graph_break", log_graph_break)
        )
        stack.enter_context(_wrapping(builder, "_automatic_dynamic", _sizes_as_symbols, options))
        stack.enter_context(_wrapping(builder, "process_automatic_dynamic", _floats_as_symbols, options))
        stack.enter_context(_wrapping(builder, "wrap_to_fake_tensor_and_record", _never_empty))
        stack.enter_context(_wrapping(utils, "run_node", _run_on_examples))
        # These guard each tensor's hints from `mark_dynamic`, which change no result.
        stack.enter_context(mock.patch.object(guards.GuardManager, "add_dimension_marking_guard", lambda *_: None))
        stack.enter_context(_wrapping(guards.GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", _guard_hooks_that_count))
        stack.enter_context(_wrapping(functions.UserFunctionVariable, "bind_args", _guard_code))
        stack.enter_context(
            _wrapping(user_defined.UserDefinedObjectVariable, "get_source_by_walking_mro", _guard_own_class)
        )
        if [type(mode) for mode in utils.get_torch_function_mode_stack()] == [options.unseen_mode]:
            state = torch_function.SymbolicTorchFunctionState
            stack.enter_context(
                mock.patch.object(state, "in_torch_function_mode", lambda self: len(self.mode_stack) > 1)
            )
        answer = convert_frame.catch_errors_wrapper(convert, Hooks())(*request)
    return answer.guarded_code and TracedFrame(answer)


def _wrapping(
    owner: Any, name: str, wrapper: Callable[..., Any], *first: Any
) -> contextlib.AbstractContextManager[Any]:
    """`wrapper` gets the original, then `first`, and then the call's arguments."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *first, *args, **kwargs))


def _sizes_as_symbols(
    original: Any, options: TraceOptions, tensor: Any, tx: Any, source: Any, is_static: bool, *args: Any, **kwargs: Any
) -> Any:
    """`dynamic=True` would also make symbols of all settings, and would take sizes that happen to be equal for one."""
    context = original(tensor, tx, source, is_static, *args, **kwargs)
    for axis, size in enumerate(() if is_static or not options.sizes_vary else tensor.shape):
        is_batch = axis == 0 and tensor.dim() > 0 and options.ones_vary
        varies = isinstance(size, int) and size > (0 if is_batch else 1)
        if axis not in getattr(tensor, "_dynamo_static_indices", ()):
            context.dynamic_sizes[axis] = DimDynamic.DYNAMIC if varies else DimDynamic.STATIC
            context.constraint_sizes[axis] = None
    return context


def _never_empty(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Where a symbol may be 1, PyTorch lets it be 0 too, and takes it not to be, unguarded."""
    value = original(*args, **kwargs)
    for size in value.shape if isinstance(value, torch_internals.FakeTensor) else ():
        if isinstance(size, torch.SymInt) and size.node.hint:
            torch._check(size >= 1)
    return value


def _floats_as_symbols(original: Any, options: TraceOptions, tx: Any, name: str, entry: Any, **kwargs: Any) -> Any:
    found = original(tx, name, entry, **kwargs)
    is_chosen = name.startswith(tuple(f"L[{local!r}]" for local in options.varying_floats)) and name.endswith("]")
    return dataclasses.replace(found, scalar=pgo.auto_dynamic) if is_chosen and type(entry.scalar) is float else found


def _run_on_examples(original: Any, tracer: Any, node: Node, args: Any, kwargs: Any, module: Any) -> Any:
    name = getattr(node.target, "__name__", node.target) if node.op.startswith("call") else ""
    if name in ("squeeze", "squeeze_") and args:  # Where a symbol may be 1, PyTorch takes it not to be, unguarded.
        axes = torch.utils._pytree.tree_leaves((args[1:], kwargs)) or range(args[0].dim())
        for axis in axes if args[0].dim() else ():
            bool(args[0].shape[axis] == 1)
    if name in _OF_ONE_DTYPE and not torch.is_autocast_enabled("cpu"):  # Without data, PyTorch lets a mix pass.
        if len({each.dtype for each in args if type(each) is torch_internals.FakeTensor}) > 1 and _are_plain(args):
            raise RuntimeError(f"the operands of {name} differ in dtype")
    if (quick := quick_shapes.result_of(node.target, args, kwargs)) is not None:
        return quick
    return original(tracer, node, args, kwargs, module)


_OF_ONE_DTYPE = ("linear", "matmul", "conv1d", "conv2d", "conv3d")


def _are_plain(values: Sequence[Any]) -> bool:
    return not any(map(torch_internals.is_traceable_wrapper_subclass, values))


def _without_drawing(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo calls a function of `random` once for an example."""
    state = random.getstate()
    try:
        return original(*args, **kwargs)
    finally:
        _set_random_state(state)


def _guard_hooks_that_count(original: Any, guard_builder: Any, guard: Any) -> None:
    """A module has six tables of hooks. Two only describe the hooks of others, and two need gradients."""
    if not guard.name.endswith("_with_kwargs") and (torch.is_grad_enabled() or "._backward_" not in guard.name):
        original(guard_builder, guard)


def _guard_code(original: Any, function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo takes for granted that a class keeps its methods."""
    if (source := function.get_source()) is not None:
        with contextlib.suppress(Exception):  # Some sources name no object outside the trace.
            if tx.output.resolve_source_value(source) is function.fn:
                guards.install_guard(source.make_guard(guards.GuardBuilder.CLOSURE_MATCH))
    return original(function, tx, *args, **kwargs)


def _guard_own_class(original: Any, variable: Any, tx: Any, name: str) -> Any:
    """Dynamo guards that no base class comes to hide an inherited attribute, but forgets the object's own class."""
    cls = type(variable.value)
    if name not in vars(cls) and (key := (id(cls), name)) not in tx.output.guarded_mro_absent_keys:
        tx.output.guarded_mro_absent_keys.add(key)
        is_absent = functools.partial(guards.GuardBuilder.DICT_NOT_CONTAINS, key=name)
        guards.install_guard(TypeDictSource(variable.cls_source).make_guard(is_absent))
    return original(variable, tx, name)


def traced_code() -> list[types.CodeType]:
    """Within a backend: every function that the trace went through."""
    return list(torch._guards.TracingContext.get().traced_code)


# Graphs


def example(node: Node) -> Any:
    """The node's value without data, as AOTAutograd or else Dynamo has noted it."""
    return node.meta.get("val", node.meta.get("example_value"))


def is_weight(placeholder: Node) -> bool:
    """A parameter, or a tensor that a module holds."""
    is_marked = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_marked) or isinstance(example(placeholder), torch.nn.Parameter)


def is_float_argument(placeholder: Node) -> bool:
    """Dynamo passes a float that varies as a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def ends_at_a_break(module: GraphModule) -> bool:
    return module.compile_subgraph_reason.graph_break


set_grad_enabled = torch._C._set_grad_enabled  # what a graph calls for `no_grad` and its kin


def guard_storage_offsets(module: GraphModule) -> None:
    """Dynamo guards its inputs' strides but not their offsets, which AOTAutograd writes into the graph as numbers."""
    for node in module.graph.find_nodes(op="placeholder"):
        value, source = example(node), getattr(node, "_dynamo_source", None)
        if source is not None and isinstance(value, torch.Tensor) and isinstance(value.storage_offset(), int):
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            guards.install_guard(offset.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def aot_autograd(
    for_training: Callable[[GraphModule], Callable[..., Any]],
    for_inference: Callable[[GraphModule, Sequence[int]], Callable[..., Any]],
    before_parting: Callable[[GraphModule], None],
) -> Backend:
    """A backend that hands on functional graphs of ATen ops.

    `for_inference` also gets the positions of the weights, and `before_parting` gets forward and backward as one.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import default_partition

    def taking_a_list(compiled: Callable[..., Any]) -> Callable[[list[Any]], Any]:
        def call(arguments: list[Any]) -> Any:
            given = tuple(arguments)
            arguments.clear()  # so that the backward pass frees saved tensors as it goes
            return compiled(*given)

        vars(call)["_boxed_call"] = True
        return never_traced(call)

    def inference(graph: GraphModule, _: Any) -> Any:
        return taking_a_list(for_inference(graph, torch._guards.TracingContext.get().fw_metadata.static_input_indices))

    def part(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        before_parting(joint)
        return default_partition(joint, *args, **kwargs)

    return aot_autograd(
        fw_compiler=lambda graph, _: taking_a_list(for_training(graph)),
        inference_compiler=inference,
        partition_fn=part,
        keep_inference_input_mutations=True,
    )


# Modules and torch function modes


def has_forward_hooks(module: torch.nn.Module) -> bool:
    everyones = torch.nn.modules.module
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or everyones._global_forward_hooks or everyones._global_forward_pre_hooks)


def function_modes() -> list[Any]:
    return utils.get_torch_function_mode_stack()


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Unlike disabling torch functions, this lets an export bring modes of its own."""
    modes = function_modes()
    utils.clear_torch_function_mode_stack()
    try:
        yield
    finally:
        utils.set_torch_function_mode_stack(modes)


# Memory. A lazy clone marks a storage as copy-on-write. With the clone gone, the next write only takes the mark off.

is_marked = torch._C._is_cow_tensor
address = torch._C._data_address  # `data_ptr` counts as a write.


def mark(tensor: torch.Tensor) -> None:
    """Raises a RuntimeError for memory that PyTorch did not allocate, or shares with other processes."""
    tensor.detach()._lazy_clone()


def has_other_holders(storage: torch.UntypedStorage) -> bool:
    """Whether anything refers to it but one tensor and this Python object."""
    return torch._C._storage_Use_Count(storage._cdata) > 2


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    first._swap_data_ptr_(second)
