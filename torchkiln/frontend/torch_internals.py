"""Every private name of PyTorch that we use, with the reason for each. Our patches are in `torch_patches.py`.

A new release of PyTorch is checked against this file. Operators whose names start with an underscore, such as
`aten._softmax`, are part of the graphs that PyTorch exports, and `torch._check` is documented: neither is listed.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import sympy
import torch
import torch._decomp
import torch._prims  # defines torch.ops.prims, in which PyTorch's decompositions end
import torch._refs  # fills the table of decompositions
import torch.utils.checkpoint
from torch._C._dynamo.guards import dict_version
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context as as_if_exporting
from torch._export.utils import _detect_fake_mode_from_gm
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import canonicalize_bool_expr
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing
from torch.utils._sympy.functions import CeilToInt, IsNonOverlappingAndDenseIndicator, Mod, PythonMod
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    # The kinds of targets in an exported graph.
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    # Tensors without data, on which we trace, and the mode that an exported graph's examples belong to.
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "detect_fake_mode",
    # Sees each op that runs; computes on real tensors in the midst of a trace.
    "TorchDispatchMode",
    "outside_tracing",
    # Libraries ask torch.compiler.is_exporting() before they take a shortcut that depends on data.
    "as_if_exporting",
    # Quantized weights are subclasses that wrap plain tensors.
    "is_traceable_wrapper_subclass",
    # Stands in guards on strides, which our graphs do not have.
    "IsNonOverlappingAndDenseIndicator",
    # An ExportedProgram describes its arguments and results in these terms.
    "pytree",
    # It changes whenever the dict does.
    "dict_version",
]

# Operators


def schema(op: OpOverload) -> Any:
    """The op's declared arguments and results."""
    return op._schema


def base_name(op: OpOverload) -> str:
    """The name without namespace and overload."""
    return op._opname


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def is_composite(op: OpOverload) -> bool:
    """Whether `op.decompose` can say it in other ops."""
    return op._can_decompose()


# `all` and `any` under other names, with which torch.distributions checks its arguments.
ALL_TRUE, ANY_TRUE = (torch._is_all_true, torch.Tensor._is_all_true), (torch._is_any_true, torch.Tensor._is_any_true)


def operator_of(op: Any) -> Any:
    """The operator behind what `torch.library.custom_op` returns."""
    return getattr(op, "_opoverload", op)


@functools.cache
def decomposition_tables() -> tuple[Mapping[Any, Callable[..., Any]], ...]:
    """Core ATen's, then all others. The public table leaves out most of the second."""
    return torch._decomp._core_aten_decompositions_post_autograd(), torch._decomp.decomposition_table


def run_auto_functionalized(name: str, op: OpOverload, **kwargs: Any) -> Any:
    """Runs a mutating custom op on copies, as the higher-order op called `name` means it."""
    from torch._higher_order_ops import auto_functionalize

    return getattr(auto_functionalize, f"{name}_dense")(op, **kwargs)


# Tensors and modules


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory. Unlike an address, fake and empty tensors have one."""
    return torch.func.debug_unwrap(tensor).untyped_storage()._cdata  # A tensor under `vmap` has none of its own.


def _made_quietly(mode: FakeTensorMode, make: Callable[[], torch.Tensor]) -> FakeTensor:
    """Without a dispatch, which takes ten times as long."""
    with in_kernel_invocation_manager(mode), torch._C.DisableTorchFunction():
        with mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
            return FakeTensor(mode, make(), torch.device("cpu"))


def fake_tensor(mode: FakeTensorMode, shape: Any, strides: Any, dtype: torch.dtype) -> FakeTensor:
    """Symbolic sizes make a new one slow to lay out, so later ones are clones, with storage of their own."""

    def new() -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def clone() -> torch.Tensor:
        firsts = vars(mode).setdefault("_torchkiln_layouts", {})
        key = dtype, *[size if type(size) is int else (size.node.expr,) for size in (*shape, *strides)]
        if key not in firsts:
            firsts[key] = new()
        return firsts[key]._lazy_clone()

    return _made_quietly(mode, clone if torch.SymInt in map(type, (*shape, *strides)) else new)


def fake_twin(tensor: Any) -> FakeTensor:
    """It is laid out alike, on storage of its own."""
    return _made_quietly(tensor.fake_mode, tensor._lazy_clone)


def geometry_of(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def fake_view(base: Any, geometry: Any) -> FakeTensor:
    return _made_quietly(base.fake_mode, lambda: base.as_strided(*geometry))


def guards_are_kept(mode: FakeTensorMode) -> bool:
    return mode.shape_env is None or not (mode.shape_env._suppress_guards_tls() or mode.shape_env.frozen)


@contextlib.contextmanager
def eager_ops() -> Iterator[None]:
    """Within a fake tensor's dispatch, ops on real tensors run as if nothing were being traced."""
    with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher(), torch._C.DisableTorchFunction():
        yield


def module_without_code(root: Any, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Its Python code is written only when it is first called, or by `with_code`."""
    return _LazyGraphModule(root, graph)


def with_code(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    _LazyGraphModule.force_recompile(module)
    return module


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def version(tensor: torch.Tensor) -> int:
    """Counts changes in place."""
    return tensor._version


def with_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd makes tensors of zeros that have none."""
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor._is_zerotensor() else tensor


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` wraps."""
    return getattr(model, "_orig_mod", model)


MEMBER_TABLES = ("_parameters", "_buffers", "_modules")  # where a module keeps what looks like its attributes


def table_holding(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """The dict in which a module keeps that parameter or buffer."""
    return module._parameters if name in module._parameters else module._buffers


def share_members(source: torch.nn.Module, twin: torch.nn.Module) -> None:
    """Both then have the same children, and the same parameters and buffers even while a trace replaces them."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "training"):
        vars(twin)[table] = vars(source)[table]
    twin._modules.update(source._modules)


def as_top_module(function: Any) -> Any:
    """A trace calls a module that it does not know from within an exception handler, which clutters every error."""
    return function._call_impl if type(function).__call__ is torch.nn.Module.__call__ else function


def buffer_of(module: torch.nn.Module, child: str, name: str) -> torch.Tensor:
    """Without the proxies that a trace puts in the way of attributes."""
    return module._modules[child]._buffers[name]


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def lazy_conjugates_resolved() -> Iterator[None]:
    """Within a dispatch mode, the ops that a kernel calls would read `x.conj()` as `x`."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.Negative, False),
    ):
        yield


def uncompiled_calls() -> contextlib.AbstractContextManager[Any]:
    """What the model has given to torch.compile runs in eager. Dynamo refuses to be told so while it is calling us."""
    import torch._dynamo.eval_frame as frames

    thread, usual = threading.get_ident(), frames._stance

    class Stance:
        def __getattr__(self, name: str) -> Any:
            return getattr(frames.DynamoStance("force_eager") if threading.get_ident() == thread else usual, name)

    return mock.patch.object(frames, "_stance", Stance())


def compile_lock() -> contextlib.AbstractContextManager[Any]:
    """Dynamo's own reentrant lock. An export may call Dynamo, and Dynamo an export, so a second lock could deadlock."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def is_transforming() -> bool:
    """Within torch.func's grad, vmap and their kin."""
    return torch._C._are_functorch_transforms_active()


def set_functional_data(tensor: FunctionalTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`, as Dynamo does it. Storage that `set_` has left can never be written again."""
    left = vars(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)).setdefault("_left", {})
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tensor):
        value = value.clone() if storage_id(value.elem) in left else value.detach()
        left[storage_id(tensor.elem)] = tensor.elem.untyped_storage()
        with torch._C._AutoDispatchBelowAutograd():  # Autograd would cut a parameter off from its uses so far.
            tensor.set_(value)


def overwrite(tensor: FunctionalTensor, value: FakeTensor) -> FunctionalTensor:
    """What functionalization does once it has the new value of a tensor that an op changes."""
    torch._functionalize_replace(tensor.elem, value)
    torch._functionalize_commit_update(tensor.elem)
    torch._functionalize_sync(tensor.elem)
    return tensor


def has_backward_hooks(owner: torch.nn.Module | torch.Tensor) -> bool:
    """Hooks can be added in public, but not listed."""
    if isinstance(owner, torch.Tensor):
        return bool(owner._backward_hooks or owner._post_accumulate_grad_hooks)
    return bool(owner._backward_hooks or owner._backward_pre_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Its own, or those that hold for all optimizers."""
    shared = sys.modules[torch.optim.Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or shared._global_optimizer_pre_hooks or shared._global_optimizer_post_hooks)


# Autograd numbers its nodes, which lets an op of the backward pass take the source line of its forward op.


def next_autograd_number() -> int:
    return torch.autograd._get_sequence_nr()


def running_autograd_number() -> int | None:
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else None


# Symbolic sizes

REMAINDERS, CEILINGS = (Mod, PythonMod), (CeilToInt,)


def fake_mode_of(program: ExportedProgram) -> FakeTensorMode | None:
    return _detect_fake_mode_from_gm(program.graph_module)


def saved_guards(program: ExportedProgram) -> list[str]:
    """Python expressions, which are all that a saved program keeps of its conditions on sizes."""
    return program._guards_code


def depends_on_data(symbol: Any) -> bool:
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


def assume_at_least(size: torch.SymInt, least: int) -> None:
    """Narrows a symbol's range without leaving a guard."""
    size.node.shape_env._update_var_to_range(size.node.expr, ValueRanges(least, int_oo))


def sizes_of_one_kept_open() -> contextlib.AbstractContextManager[Any]:
    """torch.export would fix a size that is 1 in the example, such as that of a calibration batch."""
    return shape_config.patch(backed_size_oblivious=True)


def examples_followed() -> contextlib.AbstractContextManager[Any]:
    """A trace computes on the examples' data too. It answers a test on data from them, and asserts that answer."""
    return torch._functorch.config.patch(fake_tensor_propagate_real_tensors=True)


def least_within(expression: Any, ranges: Mapping[Any, tuple[int, int | None]]) -> Any:
    """A bound by interval arithmetic, even for sizes of 0 and 1. That of a condition which always holds is true."""
    free = {symbol: sympy.Dummy(integer=True) for symbol in expression.free_symbols}
    bounds = {free[s]: ValueRanges(ranges[s][0], int_oo if ranges[s][1] is None else ranges[s][1]) for s in free}
    return bound_sympy(expression.xreplace(free), bounds).lower


def implies(shape_env: Any, condition: Any, other: Any) -> bool:
    """As `a < b` does `a != b`."""
    known = shape_env.get_implications(condition)
    forms = {canonicalize_bool_expr(each) for each in (other, other.reversed if other.is_Relational else other)}
    if isinstance(condition, sympy.Lt | sympy.Gt):
        known = [*known, (canonicalize_bool_expr(sympy.Ne(*condition.args)), sympy.true)]
    return any((form, sympy.true) in known for form in forms)


def example_size(shape_env: Any, symbol: Any) -> int:
    return int(shape_env.backed_var_to_val[symbol])


def rename_symbol(size: torch.SymInt, symbol: Any) -> None:
    """A size that depends on data is known as `symbol` from now on."""
    size.node.shape_env._rename_unbacked_to(size.node.expr, symbol)


# Tracing. make_fx would build an FX graph with strides, and take composite ops apart.


class BelowFunctionalization(TorchDispatchMode):
    """As an infrastructure mode in the proxy's place, it runs below functionalization and above the fake mode."""

    _mode_key = torch._C._TorchDispatchModeKey.PROXY

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True

    def __sym_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)  # Sizes carry their own expressions, and need no recording.


class Functionalization(FunctionalTensorMode):
    """Turns changes in place into new values."""

    def wrap(self, fake: torch.Tensor) -> FunctionalTensor:
        return FunctionalTensor(torch._to_functional_tensor(fake), self)

    def _sync_view_replay_annotations(self, *_: Any, **__: Any) -> None:
        """There are no FX nodes to annotate."""


@contextlib.contextmanager
def fake_dispatch(fake_mode: FakeTensorMode, autograd: bool) -> Iterator[None]:
    """Sets the dispatcher up as AOTAutograd does for a trace."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_ignore_backend_decomps())  # Choosing among eager's backends would put conditions on sizes.
        for context in (outside_tracing(), enable_python_dispatcher(), fake_mode):
            stack.enter_context(context)
        stack.enter_context(torch.set_grad_enabled(autograd))
        if not autograd:  # Autograd would take composite ops apart before we see them.
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        stack.callback(torch._functionalize_enable_reapply_views, torch._functionalize_enable_reapply_views(True))
        yield


def traced_node(tensor: torch.Tensor) -> tuple[Any, torch.fx.Node | None]:
    """The module of constants of torch.export's trace so far, and the node that gives `tensor`."""
    mode = proxy_tensor.get_proxy_mode()
    if mode is None or is_transforming():
        return None, None
    slot = proxy_tensor.get_proxy_slot(tensor if isinstance(tensor, FakeTensor) else tensor[...], mode.tracer, None)
    return mode.tracer.root, slot and slot.proxy.node
