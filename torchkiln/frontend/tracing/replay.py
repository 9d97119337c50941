"""Runs the FX graph of an ExportedProgram under the tracer, node by node."""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_or_false,
    optimization_hint,
    rebind_unbacked,
)

from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.torch_internals import HigherOrderOperator, OpOverload, depends_on_data, pytree
from torchkiln.frontend.tracing import blocks, control_flow, markers, strides
from torchkiln.frontend.tracing.flex_attention import flex_attention, mask_lookup
from torchkiln.frontend.tracing.graph import SYMBOLIC, leaves
from torchkiln.frontend.tracing.locations import node_location
from torchkiln.frontend.tracing.losses import VocabularyLosses
from torchkiln.frontend.tracing.repeats import LayerTraces, Values, repeated_layers
from torchkiln.frontend.tracing.rows import SingleRows
from torchkiln.frontend.tracing.tracer import current_recorder

aten = torch.ops.aten

_READS_A_VALUE = (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default)

_log = logging.getLogger(__name__)


def replay(module: torch.fx.GraphModule, *inputs: Any) -> Any:
    outer, values = current_recorder().location, Values()
    rows, losses = SingleRows(module.graph), VocabularyLosses(module)

    def run(nodes: Iterable[torch.fx.Node], values: Values) -> None:
        recorder = current_recorder()
        for node in nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            recorder.location = node_location(node, outer)
            first = torch_internals.next_autograd_number()
            fused = losses.result(node, values)
            values[node] = _run(node, *rows.arguments(node, args, kwargs)) if fused is None else fused
            for number in range(first, torch_internals.next_autograd_number()):
                recorder.forward_locations.setdefault(number, recorder.location)

    layers = repeated_layers(module, lambda node: rows.changes(node) or losses.takes_part(node))
    traces, done = LayerTraces(run, outer), {node for layer in layers.values() for node in layer.nodes}
    remaining = iter(inputs)
    for node in module.graph.nodes:
        if node in layers:
            traces.replay(layers[node], values)
        elif node.op == "placeholder":
            values[node] = next(remaining)
            _take_over_symbol(values[node], node.meta.get("val"))
        elif node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(module)
            is_graph = isinstance(attribute, torch.fx.GraphModule)
            values[node] = functools.partial(replay, attribute) if is_graph else attribute
        elif node.op == "call_function" and node not in done:
            run([node], values)
    return torch.fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)


def _take_over_symbol(given: Any, expected: Any) -> None:
    """The graph of a loop's body knows a carried integer by a symbol of its own."""
    if isinstance(given, torch.SymInt) and isinstance(expected, torch.SymInt):
        new, old = given.node.expr, expected.node.expr
        if new != old and all(each.is_Symbol and depends_on_data(each) for each in (new, old)):
            torch_internals.rename_symbol(given, old)


def _run(node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
    recorder = current_recorder()
    expected = node.meta.get("val")
    # Once the model asserts what a value is, torch.export forgets that it came from data.
    is_asserted = (
        isinstance(expected, SYMBOLIC) and node.target in _READS_A_VALUE and not free_unbacked_symbols(expected)
    )
    if isinstance(expected, SYMBOLIC) and not node.meta.get("unbacked_bindings") and not is_asserted:
        return expected
    try:
        recorder.tracer.layouts.before(node.target, args, kwargs, recorder.location)
        if isinstance(node.target, OpOverload) and torch_internals.base_name(node.target).startswith("as_strided"):
            args, kwargs = _with_our_offset(node, args, kwargs)
        if isinstance(node.target, HigherOrderOperator) and "_all_bases" in kwargs:
            kwargs = _with_copied_bases(node, kwargs)
        result = _call(node.target, args, kwargs, expected)
        recorder.tracer.layouts.after(node.target, args, kwargs, result, recorder.location)
    except ExportError:
        raise
    except Exception as error:
        _log.debug("tracing %s failed", node.target, exc_info=True)
        reason = str(error).strip().split("\n")[0]
        if not isinstance(error, NotImplementedError):
            reason = f"tracing it failed with {type(error).__name__}: {reason}"
        # Going on with stand-ins lets one error list every refusal.
        name = f"higher_order.{node.target}" if isinstance(node.target, HigherOrderOperator) else node.target
        recorder.emit(str(name), (), (), refusal=reason)
        stand_ins = [
            torch.zeros(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves(expected)
        ]
        return stand_ins if isinstance(expected, tuple | list) else stand_ins[0]
    shape_env = recorder.tracer.symbols.shape_env
    bindings = node.meta.get("unbacked_bindings") or {}
    for symbol, path in bindings.items():
        if any(getattr(step, "name", None) in ("stride", "storage_offset") for step in path):
            recorder.tracer.symbols.of_layouts.add(symbol)
    if (
        any(shape_env.replace(symbol) != symbol for symbol in bindings)
        or not bindings
        and _is_only_asserted(result, expected)
    ):
        return pytree.tree_map(_restate, *(list(x) if isinstance(x, tuple | list) else x for x in (result, expected)))
    if bindings:
        rebind_unbacked(shape_env, node, result)
    return result


def _is_only_asserted(result: Any, expected: Any) -> bool:
    """Whether a size or value depends on data, where the captured graph has what the model asserts it to be."""

    def numbers(nest: Any) -> list[Any]:
        return [
            number for leaf in leaves(nest) for number in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf])
        ]

    def is_open(number: Any) -> bool:
        return isinstance(number, SYMBOLIC) and bool(free_unbacked_symbols(number))

    pairs = zip(numbers(result), numbers(expected), strict=False)
    return any(is_open(ours) and theirs is not None and not is_open(theirs) for ours, theirs in pairs)


def _with_our_offset(node: torch.fx.Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An offset counts from the start of the example's storage, where ours starts with the tensor itself."""
    offset = strides.given_offset(node.target, args, kwargs)
    if offset is None:
        return args, kwargs
    shift = optimization_hint(node.all_input_nodes[0].meta["val"].storage_offset() - args[0].storage_offset())
    if guard_or_false(offset < shift):
        raise NotImplementedError(strides.OUTSIDE)
    return (*args[: strides.offset_position(node.target)], offset - shift), {}


def _with_copied_bases(node: torch.fx.Node, kwargs: Any) -> Any:
    """A custom op changes views of these. PyTorch's own copies are views themselves, which cannot be changed so."""
    kwargs, bases = dict(kwargs), kwargs["_all_bases"]
    for key in [key for key in kwargs if key.endswith("_storage_offset")]:
        index = kwargs[key.replace("_storage_offset", "_base_index")]
        if not strides.fills_its_memory(bases[index]):
            raise NotImplementedError("it changes a view of a tensor that has gaps or overlaps")
        kwargs[key] -= optimization_hint(node.kwargs["_all_bases"][index].meta["val"].storage_offset())
    copies = [None if base is None else base.clone() for base in bases]
    return kwargs | {"_all_bases": copies, "_only_clone_these_bases": ()}


def _restate(result: Any, expected: Any) -> Any:
    """The export has replaced a size that depends on data by what the model asserts it to be. That must be checked."""
    recorder = current_recorder()
    is_tensor = isinstance(result, torch.Tensor)
    pairs = list(zip(result.shape, expected.shape, strict=True)) if is_tensor else [(result, expected)]
    symbols = recorder.tracer.symbols
    bound = symbols.mentioned_in([(node.args, node.results) for node in recorder.graph.nodes])
    for actual, stated in pairs:
        if (symbol := symbols.expression(stated)).is_Symbol and depends_on_data(symbol) and symbol not in bound:
            symbols.define(symbol, symbols.expression(actual))
        else:
            value = symbols.text(symbol)
            message = f"a size or value that depends on data is not {value}, as the model asserts or the export assumed"
            holds = (
                actual if symbol is sympy.true else torch.sym_not(actual) if symbol is sympy.false else actual == stated
            )
            recorder.emit(aten._assert_scalar.default, (holds, message), ())
    if not is_tensor:
        return expected
    padding = [amount for actual, stated in reversed(pairs) for amount in (0, stated - actual)]
    return recorder.emit(aten.constant_pad_nd.default, (result, padding), [expected])[0]


def _call(target: Any, args: Any, kwargs: Any, expected: Any) -> Any:
    if target is aten._assert_scalar.default:
        symbols = current_recorder().tracer.symbols
        mentioned = symbols.mentioned_in(args)
        for symbol in mentioned & symbols.not_empty.keys():
            if len(mentioned) == 1 and not symbols.expression(args[0]).subs(symbol, 0):
                args = (
                    args[0],
                    f"a tensor is empty, and the export has only the other branch of {symbols.not_empty[symbol]}",
                )
        return None if mentioned & symbols.of_layouts else current_recorder().emit(target, args, ())
    if target is markers.set_requires_grad and not current_recorder().has_autograd:
        return None
    if target is blocks.repeated_block:
        return blocks.replay_block(args[0], args[1], args[2], expected)
    if target in markers.MEANINGS:
        return markers.MEANINGS[target](*args, **kwargs)
    if target is aten._conj.default and isinstance(args[0], complex):  # in the gradient of a product with a number
        return torch.scalar_tensor(args[0].conjugate(), dtype=expected.dtype)
    if target is aten.embedding.default:
        args = args[:4]  # Its gradient is dense here.
    if not isinstance(target, HigherOrderOperator):
        return target(*args, **kwargs)
    if target.name() not in _HIGHER_ORDER:
        raise NotImplementedError("this higher-order op is not supported")
    results = _HIGHER_ORDER[target.name()](*args, **kwargs)
    if target.name() == "cond":  # Its branches return scalars as tensors, and leave None out.
        remaining = iter(results)
        tensors = [None if like is None else next(remaining) for like in expected]
        return [t if t is None or isinstance(like, torch.Tensor) else t.item() for t, like in zip(tensors, expected)]
    return results


def _with_grad_mode(enabled: bool, function: Any, *args: Any) -> Any:
    with torch.set_grad_enabled(enabled and current_recorder().has_autograd):
        return function(*args)


def _with_autocast(device: str, dtype: Any, enabled: bool, _cache: Any, function: Any, *args: Any) -> Any:
    with torch.autocast(device, dtype, enabled, cache_enabled=False):
        return function(*args)


def _with_out_dtype(op: Any, dtype: torch.dtype, *args: Any) -> torch.Tensor:
    wide = functools.reduce(torch.promote_types, [x.dtype for x in args if isinstance(x, torch.Tensor)], dtype)
    return op(*(x.to(wide) if isinstance(x, torch.Tensor) else x for x in args)).to(dtype)


def _associative_scan(combine: Any, sequences: Any, extra: Any = ()) -> list[torch.Tensor]:
    def step(*values: Any) -> list[Any]:
        return list(leaves(combine(*values))) * 2

    firsts = [sequence[0] for sequence in sequences]
    rest = control_flow.scan(step, firsts, [sequence[1:] for sequence in sequences], extra)[len(firsts) :]
    return [torch.cat([first.unsqueeze(0), others]) for first, others in zip(firsts, rest, strict=True)]


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": control_flow.cond,
    "while_loop": control_flow.while_loop,
    "scan": control_flow.scan,
    "map_impl": lambda function, sequences, extra: control_flow.scan(function, (), sequences, extra),
    "associative_scan": _associative_scan,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _with_autocast,
    "out_dtype": _with_out_dtype,
    "flex_attention": flex_attention,
    "flat_apply": mask_lookup,
    "wrap": lambda function, *args: function(*args),
    "tag_activation_checkpoint": lambda function, *args, **_: function(*args),
    "invoke_subgraph": lambda function, _name, *args: function(*args),
    "strict_mode": lambda function, args: function(*args),
    "hints_wrapper": lambda function, args, kwargs, **_: function(*args, **kwargs),
    "with_effects": lambda token, op, *args, **kwargs: (token, *leaves(op(*args, **kwargs))),
    "auto_functionalized": functools.partial(torch_internals.run_auto_functionalized, "auto_functionalized"),
    "auto_functionalized_v2": functools.partial(torch_internals.run_auto_functionalized, "auto_functionalized_v2"),
}
