"""Restates a graph as a module over tensors alone, and exports it with as many sizes free as it allows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from torchkiln import frontend, lowering
from torchkiln.api import parameters
from torchkiln.api.exported import ExportOutput
from torchkiln.common.signature import Method
from torchkiln.errors import ArgumentError, ExportError, UnsupportedError
from torchkiln.frontend import torch_internals, windows
from torchkiln.frontend.capture.examples import tune_for_given_sizes
from torchkiln.frontend.capture.exporting import capture_program
from torchkiln.frontend.capture.plain_graphs import capture_plain
from torchkiln.frontend.dynamo_internals import example, is_float_argument, source_of
from torchkiln.frontend.tracing import blocks
from torchkiln.runtime_bridge.shapes import bind_sizes, check_layouts

_log = logging.getLogger(__name__)

# The least batch and length that kernels for tokens are tuned for. A first call is often one short text.
_TYPICAL_TOKENS = (8, 64)
_KEPT_META = "stack_trace", blocks.COPY_OF


def _symbolic(size: Any) -> sympy.Expr | None:
    return size.node.expr if isinstance(size, torch.SymInt) and not size.node.expr.is_number else None


def takes(method: Method, inputs: Sequence[torch.Tensor]) -> bool:
    try:
        check_layouts(method, inputs, bind_sizes(method, [tensor.shape for tensor in inputs]))
    except ArgumentError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Form:
    """How an artifact gets each input of a graph, by position. An integer is a size, if need be of an empty tensor."""

    weights: tuple[int, ...]  # when it is loaded
    tensors: tuple[int, ...]
    carried: tuple[int, ...]  # integers that no tensor has as a size
    signs: tuple[tuple[int, bool], ...]  # of those: whether each is negative
    fixed: tuple[tuple[int, str], ...]  # numbers that are compiled in, as text, which tells 0.0 from -0.0

    @staticmethod
    def for_call(module: GraphModule, weights: Sequence[int], arguments: Sequence[Any]) -> list[Form]:
        """The most general form, and then those that fix this call's floats and integers."""
        used = dict(enumerate(module.graph.find_nodes(op="placeholder")))
        tensors = [at for at in used if at not in weights and isinstance(arguments[at], torch.Tensor)]
        sizes = {_symbolic(size) for at in tensors for size in getattr(example(used[at]), "shape", ())}
        integers = [at for at, node in used.items() if _symbolic(example(node)) not in {None, *sizes}]
        floats = [at for at in tensors if is_float_argument(used[at])]
        forms = []
        for fixed in ([], floats, floats + integers):
            carried = tuple(at for at in integers if at not in fixed)
            signs = tuple((at, arguments[at] < 0) for at in carried)
            values = tuple((at, repr(_number(arguments[at]))) for at in fixed)
            forms.append(Form(tuple(weights), tuple(at for at in tensors if at not in fixed), carried, signs, values))
        return list(dict.fromkeys(forms))

    def inputs(self, arguments: Sequence[Any]) -> list[torch.Tensor] | None:
        """None if the call's numbers do not fit."""
        tensors = [arguments[at] for at in self.tensors]
        if not (self.signs or self.fixed):
            return tensors
        if any((arguments[at] < 0) != is_negative for at, is_negative in self.signs):
            return None
        if any(repr(_number(arguments[at])) != text for at, text in self.fixed):
            return None
        return tensors + [torch.empty(abs(arguments[at]), 0) for at in self.carried]


def _number(argument: Any) -> Any:
    return argument.item() if isinstance(argument, torch.Tensor) else argument


def weight_name(position: int) -> str:
    return f"weight{position}"


def export_form(module: GraphModule, form: Form, arguments: Sequence[Any], with_weights: bool) -> ExportOutput:
    """An export that takes this call. Unless it is `with_weights`, it depends on no weight's value."""
    placeholders = module.graph.find_nodes(op="placeholder")
    shapes = [tuple(getattr(example(placeholders[at]), "shape", arguments[at].shape)) for at in form.tensors]
    shapes += [(example(placeholders[at]), 0) for at in form.carried]
    restated = _over_tensors(module, form, arguments, shapes)
    for at in form.weights if with_weights else ():
        restated.get_buffer(weight_name(at)).copy_(arguments[at].detach())
    inputs = form.inputs(arguments)
    assert inputs is not None
    failure: Exception | None = None
    tries = list(_attempts(inputs, shapes, _has_tangled_sizes(module)))
    attempts = [functools.partial(_exported, restated, *each) for each in tries]
    # These go first for their speed. What they refuse is tried again, as only the others name the line at fault.
    if (shorter := blocks.outlined(restated)) is not None:
        attempts.insert(0, functools.partial(_exported, shorter, *tries[0]))
    if not any(node.meta.get("unbacked_bindings") for node in module.graph.nodes):
        sources = [*(source_of(placeholders[at]) for at in form.tensors), *[None] * len(form.carried)]
        attempts.insert(0, functools.partial(_plain, shorter or restated, *tries[0], sources))
    for attempt in attempts:
        try:
            with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
                if (program := attempt()) is None:
                    continue
                tune_for_given_sizes(program, _typical(inputs))
                exported = _imported(program, lends=not with_weights)
        except (ExportError, UnsupportedError) as error:
            _log.debug("no export with the free axes %s", attempt.args[2], exc_info=True)
            failure = error
            continue
        except (AssertionError, NotImplementedError) as error:  # A pattern needs a size to be fixed, most often.
            _log.debug("no export with the free axes %s", attempt.args[2], exc_info=True)
            failure = ExportError(f"the graph cannot be lowered: {error}")
            continue
        if takes(exported.signature.methods[0], inputs):
            return exported
    raise failure or ExportError("no export of the graph takes the arguments that it was traced with")


def _exported(module: GraphModule, examples: tuple[torch.Tensor, ...], free: list[list[int]]) -> ExportedProgram | None:
    """Dynamo has seen all that the model does, and guards it, so there is nothing to prove."""
    axes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) or None for each in free) if any(free) else None
    return capture_program(torch_internals.with_code(module), examples, None, axes, strict=False, verify=False)


def _plain(*arguments: Any) -> ExportedProgram | None:
    try:
        return capture_plain(*arguments)
    except Exception:  # torch.export will take it, or explain why not.
        _log.debug("the graph is not plain", exc_info=True)
        return None


def _imported(program: ExportedProgram, lends: bool) -> ExportOutput:
    marks, supported = parameters.external_marks(program, lends), lowering.supported_ops()
    imported = frontend.import_model(program, supported=supported, verify=False, external=marks.keys(), is_blank=lends)
    return ExportOutput(imported, marks, program, lends=lends)


def _over_tensors(module: GraphModule, form: Form, arguments: Sequence[Any], shapes: list[Any]) -> GraphModule:
    graph, placeholders = Graph(), module.graph.find_nodes(op="placeholder")
    inputs = [graph.placeholder(f"input{number}") for number in range(len(shapes))]
    copies: dict[Node, Any] = {placeholders[at]: node for at, node in zip(form.tensors, inputs)}
    places = {_symbolic(size): (node, axis) for node, shape in zip(inputs, shapes) for axis, size in enumerate(shape)}
    held = {node.target: operator.attrgetter(node.target)(module) for node in module.graph.nodes if _is_held(node)}
    for at in form.weights:
        held[weight_name(at)] = torch.empty_strided(
            arguments[at].shape, arguments[at].stride(), dtype=arguments[at].dtype
        )
        copies[placeholders[at]] = graph.get_attr(weight_name(at))
    for at, node in enumerate(placeholders):
        if node in copies:
            continue
        if at in dict(form.fixed) or _symbolic(example(node)) is None:
            copies[node] = _number(arguments[at])
            copies.update(dict.fromkeys(node.users if is_float_argument(node) else (), copies[node]))
        else:
            copies[node] = graph.call_function(torch.ops.aten.sym_size.int, places[_symbolic(example(node))])
            if (at, True) in form.signs:
                copies[node] = graph.call_function(operator.neg, (copies[node],))
    for node in module.graph.nodes:
        if node.op != "placeholder" and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {key: value for key, value in node.meta.items() if key in _KEPT_META}
    restated = torch_internals.module_without_code(held, graph).eval()
    for name, _ in list(restated.named_buffers()):  # Only weights are left out of the artifact.
        owner, _, own_name = name.rpartition(".")
        is_weight = name in map(weight_name, form.weights)
        restated.get_submodule(owner).register_buffer(own_name, restated.get_buffer(name), persistent=is_weight)
    return restated


def _is_held(node: Node) -> bool:
    return node.op in ("get_attr", "call_module")


def _has_tangled_sizes(module: GraphModule) -> bool:
    sizes = {_symbolic(size) for node in module.graph.nodes for size in getattr(example(node), "shape", ())}
    return any(map(windows.is_tangled, sizes - {None}))


def _attempts(
    inputs: list[torch.Tensor], shapes: list[Any], only_batch: bool
) -> Iterator[tuple[tuple[torch.Tensor, ...], list[list[int]]]]:
    """Examples and their free axes: all that Dynamo has left free, all but each tensor's last, its first, and none."""
    choices = [inputs]
    with contextlib.suppress(TypeError):  # A size has a symbol that no other size is equal to.
        choices.insert(0, _without_ones(inputs, shapes))
    tried = []
    for count, examples in [*itertools.product([1] if only_batch else [None, -1, 1], choices), (0, inputs)]:
        free = [
            [axis for axis, size in enumerate(shape[:count]) if _symbolic(size) is not None and tensor.shape[axis] > 1]
            for tensor, shape in zip(examples, shapes)
        ]
        if free not in tried and (any(free) or examples is inputs):
            tried.append(free)
            yield tuple(examples), free


def _without_ones(inputs: list[torch.Tensor], shapes: list[Any]) -> list[torch.Tensor]:
    """torch.export fixes a size that is 1 in the example, so each symbol that is 1 in this call becomes 2."""
    pairs = [(_symbolic(size), n) for tensor, shape in zip(inputs, shapes) for size, n in zip(shape, tensor.shape)]
    values = {symbol: sympy.Integer(2 if n == 1 else n) for symbol, n in pairs if isinstance(symbol, sympy.Symbol)}

    sizes = [size for shape in shapes for size in shape if _symbolic(size) is not None]
    guards = [guard.expr for size in sizes[:1] for guard in size.node.shape_env.guards]
    if any(guard.xreplace(values) is sympy.false for guard in guards):  # The graph holds only for a size of 1.
        return inputs

    def enlarged(tensor: torch.Tensor, shape: Any) -> torch.Tensor:
        symbols = zip(map(_symbolic, shape), tensor.shape)
        sizes = tuple(n if symbol is None else int(symbol.xreplace(values)) for symbol, n in symbols)
        return tensor if sizes == tensor.shape else tensor.new_zeros(sizes)

    return list(map(enlarged, inputs, shapes))


def _typical(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors of the sizes to choose tiles for."""
    if all(tensor.dim() == 2 and not tensor.is_floating_point() for tensor in inputs):
        return [torch.empty(tuple(map(max, tensor.shape, _TYPICAL_TOKENS)), device="meta") for tensor in inputs]
    return inputs
