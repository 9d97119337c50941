"""What we change in TorchDynamo for the length of one trace, with the reason for each change.

A patch whose target is gone raises, so that no release of PyTorch loses a guard in silence.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import random
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
import torch._dynamo
from torch._dynamo import exc, guards, pgo, symbolic_convert, utils, variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, TypeDictSource
from torch._dynamo.variables import builder, dicts, functions, misc, nn_module, torch_function, user_defined
from torch._dynamo.variables import tensor as tensor_variables
from torch.export._trace import _ignore_backend_decomps
from torch.fx import Node
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic

from torchkiln.frontend import quick_shapes, torch_internals, torch_patches, windows
from torchkiln.frontend.dynamo_repeats import Repeats, value_at
from torchkiln.frontend.tracing.locations import is_own_file

MASKS = "transformers.masking_utils"


@dataclasses.dataclass(frozen=True)
class TraceOptions:
    whole: bool = False  # A graph break is an error.
    sizes_vary: bool = True  # All sizes of all tensors but weights are symbols.
    ones_vary: bool = True  # So is a batch of one, and a symbol may stand for 1.
    numbers_vary: bool = True  # A number becomes a symbol once it has changed.
    attributes_vary: bool = False  # So does a module's integer attribute.
    varying_floats: tuple[str, ...] = ()  # The floats in these local variables are symbols from the start.
    unseen_mode: type | None = None  # a torch function mode that changes no result, and is not traced
    blocks_repeat: bool = False  # The frame always gets the same modules, so twins among them can share a trace.
    shows_appends: bool = False  # A graph that is never run must show all that it changes.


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


@contextlib.contextmanager
def applied(options: TraceOptions, on_break: Callable[[BaseException], None]) -> Iterator[None]:
    """The caller holds Dynamo's lock."""
    translator, appends, sizes = symbolic_convert.InstructionTranslatorBase, _Appends(), _Sizes(options)
    settings = {
        "allow_unspec_int_on_nn_module": options.attributes_vary,
        "specialize_int": not options.numbers_vary,
        "specialize_float": not options.numbers_vary,
        "automatic_dynamic_shapes": options.numbers_vary,
    }
    patches = [
        torch._dynamo.config.patch(_SETTINGS | settings),
        # We say what went wrong ourselves.
        mock.patch.object(translator, "log_graph_break", lambda _tx, _code, reason, exc: on_break(exc)),
        mock.patch.object(tensor_variables.log, "disabled", True),
        mock.patch.object(symbolic_convert, "get_funcname", lambda *_: None),  # It tokenizes whole files, for a log.
        mock.patch.object(guards, "get_verbose_code_part", lambda code, _: code),  # It quotes a line for each guard.
        torch_patches.quiet_failures(),
        warnings.catch_warnings(action="ignore"),
        # A trace draws nothing that counts, and a rewind after it would repeat other threads' numbers.
        torch_patches.patched(torch.random, "set_rng_state", lambda _: None),
        _wrapping(user_defined, "call_random_fn", _without_drawing),
        # Sizes
        _ignore_backend_decomps(),  # A choice among eager's kernels would guard the batch size.
        shape_config.patch(backed_size_oblivious=options.sizes_vary and options.ones_vary),
        _wrapping(builder, "_automatic_dynamic", sizes.as_symbols),
        _wrapping(builder, "get_fake_value", sizes.look_for_windows),
        _wrapping(builder, "process_automatic_dynamic", _floats_as_symbols, options),
        _wrapping(builder, "wrap_to_fake_tensor_and_record", _never_empty),
        _wrapping(utils, "run_node", _run_on_examples),
        # Guards that are missing
        _wrapping(functions.UserFunctionVariable, "bind_args", _guard_code),
        _wrapping(user_defined.UserDefinedObjectVariable, "get_source_by_walking_mro", _guard_own_class),
        _wrapping(symbolic_convert, "is_stdlib", lambda is_stdlib, module: module is not os and is_stdlib(module)),
        _wrapping(functions.WrapperUserFunctionVariable, "call_function", _keep_users_caches),
        _wrapping(dicts.ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_missing_key),
        _wrapping(dicts.ConstDictVariable, "len", _guard_global_hooks),
        _wrapping(translator, "_load_attr", _guard_missing_attribute),
        _wrapping(functions.UserFunctionVariable, "call_function", _leave_droppable_masks),
        # Guards that only cost. The first is on each tensor's hints from `mark_dynamic`.
        mock.patch.object(guards.GuardManager, "add_dimension_marking_guard", lambda *_: None),
        _wrapping(guards.GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", _guard_hooks_that_count),
        # Graph breaks that are not needed
        _wrapping(misc.LoggingLoggerVariable, "call_method", _log_after_graph),
        _wrapping(variables.TorchInGraphFunctionVariable, "call_function", _check_within_graph),
    ]
    patches += _tracing_blocks_once() if options.blocks_repeat else ()
    if not options.shows_appends:
        patches.append(_wrapping(translator, "_load_attr", appends.load_attribute))
        patches.append(_wrapping(builder.VariableBuilder, "_wrap", appends.wrap))
    if [type(mode) for mode in utils.get_torch_function_mode_stack()] == [options.unseen_mode]:
        state = torch_function.SymbolicTorchFunctionState
        patches.append(mock.patch.object(state, "in_torch_function_mode", lambda self: len(self.mode_stack) > 1))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


@contextlib.contextmanager
def _wrapping(owner: Any, name: str, wrapper: Callable[..., Any], *first: Any) -> Iterator[None]:
    """`wrapper` gets the original, then `first`, and then the call's arguments."""
    original = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *first, *args, **kwargs)):
        yield


class _Sizes:
    """`dynamic=True` would also make symbols of all settings, and would take sizes that happen to be equal for one.

    Padding a picture to windows makes a trace with symbols ten times as slow. Such a trace starts again with only the
    batch as a symbol, and leaves it to Dynamo to free the sizes that change later.
    """

    def __init__(self, options: TraceOptions) -> None:
        self._options, self._has_windows = options, False

    def as_symbols(
        self, original: Any, tensor: Any, tx: Any, source: Any, is_static: bool, *args: Any, **kwargs: Any
    ) -> Any:
        context = original(tensor, tx, source, is_static, *args, **kwargs)
        shape = () if is_static or not self._options.sizes_vary else tensor.shape
        for axis, size in enumerate(shape[:1] if self._has_windows else shape):
            is_batch = axis == 0 and self._options.ones_vary
            varies = isinstance(size, int) and size > (0 if is_batch else 1)
            if axis not in getattr(tensor, "_dynamo_static_indices", ()):
                context.dynamic_sizes[axis] = DimDynamic.DYNAMIC if varies else DimDynamic.STATIC
                context.constraint_sizes[axis] = None
        return context

    def look_for_windows(self, original: Any, node: Node, tx: Any, *args: Any, **kwargs: Any) -> Any:
        value = original(node, tx, *args, **kwargs)
        if self._has_windows or not isinstance(value, torch_internals.FakeTensor):
            return value
        if any(isinstance(size, torch.SymInt) and windows.is_counted_in(size.node.expr) for size in value.shape):
            self._has_windows = True
            tx.speculation_log.clear()
            raise exc.RestartAnalysis(restart_reason="a picture is padded to windows")
        return value


def _never_empty(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Where a symbol may be 1, PyTorch lets it be 0 too, and takes it not to be, unguarded."""
    value = original(*args, **kwargs)
    for size in value.shape if isinstance(value, torch_internals.FakeTensor) else ():
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.hint:
            torch_internals.assume_at_least(size, 1)
    return value


def _floats_as_symbols(original: Any, options: TraceOptions, tx: Any, name: str, entry: Any, **kwargs: Any) -> Any:
    found = original(tx, name, entry, **kwargs)
    is_chosen = name.startswith(tuple(f"L[{local!r}]" for local in options.varying_floats)) and name.endswith("]")
    return dataclasses.replace(found, scalar=pgo.auto_dynamic) if is_chosen and type(entry.scalar) is float else found


def _run_on_examples(original: Any, tracer: Any, node: Node, args: Any, kwargs: Any, module: Any) -> Any:
    name = getattr(node.target, "__name__", node.target) if node.op.startswith("call") else ""
    if name in ("squeeze", "squeeze_") and args:  # Where a symbol may be 1, PyTorch takes it not to be, unguarded.
        axes = torch_internals.pytree.tree_leaves((args[1:], kwargs)) or range(args[0].dim())
        for axis in axes if args[0].dim() else ():
            bool(args[0].shape[axis] == 1)
    if name in _OF_ONE_DTYPE and not torch.is_autocast_enabled("cpu"):  # Without data, PyTorch lets a mix pass.
        if len({each.dtype for each in args if type(each) is torch_internals.FakeTensor}) > 1 and _are_plain(args):
            raise RuntimeError(f"the operands of {name} differ in dtype")
    if (quick := quick_shapes.result_of(node.target, args, kwargs)) is not None:
        return quick
    if _ONLY_STRIDES_ASK_FOR_ONE.fullmatch(str(name)):
        with contextlib.suppress(RuntimeError), _wrapping(SymNode, "guard_bool", _as_for_a_larger_batch):
            return original(tracer, node, args, kwargs, module)
    return original(tracer, node, args, kwargs, module)


def _as_for_a_larger_batch(original: Any, test: Any, *place: Any) -> bool:
    """Strides that are right for any batch are right for one, so a choice among them need not fix the batch."""
    ones = [each for each in test.expr.free_symbols if test.shape_env.backed_var_to_val.get(each) == 1]
    outcome = test.expr.xreplace({each: sympy.Dummy(integer=True, positive=True) + 1 for each in ones})
    return bool(outcome) if ones and outcome in (sympy.true, sympy.false) else original(test, *place)


# The shapes of their results do not depend on whether a size is 1, unless they would otherwise fail.
_ONLY_STRIDES_ASK_FOR_ONE = re.compile(
    r"conv.*|linear|matmul|view|reshape|(un)?flatten|.*pool\dd|interpolate|pad|.*_norm|pixel_(un)?shuffle|grid_sample"
    r"|multi_head_attention_forward"
)
_OF_ONE_DTYPE = ("linear", "matmul", "conv1d", "conv2d", "conv3d")


def _are_plain(values: Sequence[Any]) -> bool:
    return not any(map(torch_internals.is_traceable_wrapper_subclass, values))


def _without_drawing(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo calls a function of `random` once for an example."""
    state = random.getstate()
    try:
        return original(*args, **kwargs)
    finally:
        random.setstate(state)


class _LaterCall(misc.DebuggingVariable):
    """A method that returns None. The frame's compiled code calls it once the graph has run."""

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        tx.output.root_tx.debug_locals.append((self, list(args)))
        return variables.ConstantVariable.create(None)


def _log_after_graph(original: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Libraries log from within their layers, and each message would end a graph."""
    is_message = name in ("debug", "info", "info_once", "warning", "warning_once", "warning_advice") and not kwargs
    if is_message and logger.source and tx.output.is_root_tracer() and all(each.is_python_constant() for each in args):
        return _LaterCall(None, source=AttrSource(logger.source, name)).call_function(tx, args, {})
    return original(logger, tx, name, args, kwargs)


def _check_within_graph(original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """transformers checks tensors with a function that reads them in Python."""
    if function.value is not torch._check_tensor_all or len(args) != 1 or kwargs:
        return original(function, tx, args, kwargs)
    holds = args[0].call_method(tx, "all", [], {})
    message = variables.ConstantVariable.create("Expected cond to be True, but got False")
    return variables.TorchInGraphFunctionVariable(torch._assert_async).call_function(tx, [holds, message], {})


class _Appends:
    """Dynamo guards the length of a list in which a hook collects results, and so would trace each call anew.

    A list that the trace does not read is appended to once the graph has run.
    """

    def __init__(self) -> None:
        self._read: set[int] = set()
        self._deferred: set[int] = set()

    def load_attribute(self, original: Any, tx: Any, name: Any) -> None:
        owner = tx.stack[-1]
        is_unread = name == "append" and type(owner) is variables.LazyVariableTracker and not owner.is_realized()
        if not (is_unread and owner.peek_type() is list and tx.output.is_root_tracer()):
            return original(tx, name)
        if id(owner.peek_value()) in self._read or owner.source is None:
            return original(tx, name)
        self._deferred.add(id(owner.peek_value()))
        guards.install_guard(owner.source.make_guard(guards.GuardBuilder.TYPE_MATCH))
        tx.pop()
        tx.push(_LaterCall(owner.peek_value().append, source=AttrSource(owner.source, name)))

    def wrap(self, original: Any, maker: Any, value: Any) -> Any:
        if type(value) is list:
            self._read.add(id(value))
            if id(value) in self._deferred:
                self._deferred.remove(id(value))
                raise exc.RestartAnalysis(restart_reason="a list is read after an append")
        return original(maker, value)


def _guard_hooks_that_count(original: Any, guard_builder: Any, guard: Any) -> None:
    """A module has six tables of hooks. Two only describe the hooks of others, and two need gradients."""
    if not guard.name.endswith("_with_kwargs") and (torch.is_grad_enabled() or "._backward_" not in guard.name):
        original(guard_builder, guard)


def _keep_users_caches(original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo traces through `lru_cache`, which is right only for a pure function. Those of libraries are."""
    code = getattr(getattr(function.wrapper_obj, "__wrapped__", None), "__code__", None)
    if hasattr(function.wrapper_obj, "cache_info") and code is not None and is_own_file(code.co_filename):
        exc.unimplemented(gb_type="A function with a cache", context="", explanation="It may not be pure.", hints=[])
    return original(function, tx, args, kwargs)


def _guard_missing_key(original: Any, table: Any, tx: Any, key: Any) -> Any:
    """Code that catches the KeyError, as `os.environ.get` does, would not see the key being added."""
    if key not in table:
        table.install_dict_contains_guard(tx, [key])
    return original(table, tx, key)


def _guard_missing_attribute(original: Any, tx: Any, name: str) -> None:
    """Likewise for code that catches the AttributeError."""
    source = tx.stack[-1].source
    try:
        original(tx, name)
    except exc.ObservedAttributeError:
        if source is not None:
            guards.install_guard(source.make_guard(functools.partial(guards.GuardBuilder.HASATTR, attr=name)))
        raise


def _guard_global_hooks(original: Any, table: Any) -> int:
    """Dynamo counts the hooks that hold for all modules, and does not guard the count."""
    if table.source is not None and table.source.name.endswith("_hooks") and "._global_" in table.source.name:
        guards.install_guard(table.source.make_guard(guards.GuardBuilder.SEQUENCE_LENGTH))
    return original(table)


def _guard_code(original: Any, function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo takes for granted that a class keeps its methods."""
    if (source := function.get_source()) is not None:
        with contextlib.suppress(Exception):  # Some sources name no object outside the trace.
            if value_at(source, tx.output) is function.fn:
                guards.install_guard(source.make_guard(guards.GuardBuilder.CLOSURE_MATCH))
    return original(function, tx, *args, **kwargs)


def _leave_droppable_masks(original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Outside a trace, transformers drops a causal mask that has no padding, and counts on the layers to be causal.

    Where they are not, the result depends on that, so the mask is made in Python.
    """
    is_causal_mask = function.fn.__module__ == MASKS and function.fn.__name__.endswith("causal_mask")
    if is_causal_mask and "self" in tx.symbolic_locals:
        caller = getattr(tx.symbolic_locals["self"].realize(), "value", None)
        may_drop = getattr(getattr(caller, "config", None), "_attn_implementation", None) == "sdpa"
        layers = caller.modules() if may_drop and isinstance(caller, torch.nn.Module) else ()
        tells_layers = any(isinstance(keywords, tuple) and "is_causal" in keywords for keywords in tx.f_code.co_consts)
        if {layer.is_causal for layer in layers if hasattr(layer, "is_causal")} == {False} and not tells_layers:
            exc.unimplemented(gb_type="A causal mask for layers that are not", context="", explanation="", hints=[])
    return original(function, tx, args, kwargs)


def _guard_own_class(original: Any, variable: Any, tx: Any, name: str) -> Any:
    """Dynamo guards that no base class comes to hide an inherited attribute, but forgets the object's own class."""
    cls = type(variable.value)
    if name not in vars(cls) and (key := (id(cls), name)) not in tx.output.guarded_mro_absent_keys:
        tx.output.guarded_mro_absent_keys.add(key)
        is_absent = functools.partial(guards.GuardBuilder.DICT_NOT_CONTAINS, key=name)
        guards.install_guard(TypeDictSource(variable.cls_source).make_guard(is_absent))
    return original(variable, tx, name)


def _repeats(output: Any) -> Repeats:
    """Dynamo starts afresh at each graph break that it finds."""
    if "_torchkiln_repeats" not in vars(output):
        output._torchkiln_repeats = Repeats()
    return output._torchkiln_repeats


def _tracing_blocks_once() -> list[contextlib.AbstractContextManager[None]]:
    def wrapping(owner: Any, name: str, method: Any, output_of: Callable[..., Any]) -> Any:
        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
            return method(_repeats(output_of(*args)), original, *args, **kwargs)

        return _wrapping(owner, name, wrapper)

    changes = {"mutation": Repeats.note_mutation, "store_attr": Repeats.note_store, "load_attr": Repeats.note_load}
    return [
        wrapping(nn_module.UnspecializedNNModuleVariable, "call_function", Repeats.call_block, lambda *x: x[1].output),
        wrapping(builder.VariableBuilder, "_call_impl", Repeats.note_read, lambda maker, _: maker.tx.output),
        wrapping(variables.VariableTracker, "build", Repeats.note_lookup, lambda tx, *_: tx.output),
        *(wrapping(SideEffects, *change, lambda own, *_: own.output_graph_weakref()) for change in changes.items()),
    ]
