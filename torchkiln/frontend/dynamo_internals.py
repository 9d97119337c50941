"""Every private name of TorchDynamo and AOTAutograd that we use, with its reason. `dynamo_patches` has our patches.

Tested with torch 2.14.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import random
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch._dynamo
from torch._C._dynamo import eval_frame as hook
from torch._dynamo import convert_frame, eval_frame, exc, guards, trace_rules, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.mutation_guard import install_generation_tagging_init
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.fx import GraphModule, Node

from torchkiln.frontend import dynamo_patches
from torchkiln.frontend.dynamo_patches import TraceOptions

__all__ = ["TraceOptions"]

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


_DECORATORS = "transformers.utils.deprecation"


def makes_a_mask(frame: Frame) -> bool:
    """One of transformers' functions that take another path under a trace, or the decorator around one."""
    decorated = frame.f_locals.get("func") if frame.f_globals.get("__name__") == _DECORATORS else None
    return dynamo_patches.MASKS in (frame.f_globals.get("__name__"), getattr(decorated, "__module__", None))


def run_all_as_python() -> ConvertFrameReturn:
    """A frame hook's answer. The calls within the frame do not come to the hook."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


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


def trace(
    request: tuple[Frame, Any, Any], backend: Backend, options: TraceOptions, on_break: Callable[[GraphBreak], None]
) -> TracedFrame | None:
    """Traces the frame that a hook was asked about. None if there is nothing in it to compile.

    Raises what Dynamo does if it has to give the whole frame up.
    """
    convert = convert_frame.convert_frame_assert(backend, one_graph=options.whole)
    with convert_frame.compile_lock, dynamo_patches.applied(options, lambda error: on_break(GraphBreak.of(error))):
        answer = convert_frame.catch_errors_wrapper(convert, Hooks())(*request)
    return answer.guarded_code and TracedFrame(answer)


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


def source_of(placeholder: Node) -> Any:
    """Where Dynamo has found the input. None in a graph from AOTAutograd."""
    return getattr(placeholder.meta.get("grapharg"), "source", None)


def is_float_argument(placeholder: Node) -> bool:
    """Dynamo passes a float that varies as a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


parse_schema = torch._C.parse_schema  # A node of TorchScript gives its operator's as text.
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


WEIGHT_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")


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


def mark(tensor: torch.Tensor) -> None:
    """Raises a RuntimeError for memory that PyTorch did not allocate, or shares with other processes."""
    tensor.detach()._lazy_clone()


def has_other_holders(storage: torch.UntypedStorage) -> bool:
    """Whether anything refers to it but one tensor and this Python object."""
    return torch._C._storage_Use_Count(storage._cdata) > 2


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    first._swap_data_ptr_(second)
