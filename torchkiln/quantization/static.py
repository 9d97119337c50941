"""Static int8 through torchao's PT2E flow."""

from __future__ import annotations

import itertools
import types
from typing import Any

import torch
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as marking
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torchkiln.errors import ArgumentError, ExportError
from torchkiln.frontend.torch_internals import pytree, sizes_of_one_kept_open
from torchkiln.quantization.calibration import Batch, batches_of, blaming_batch

aten = torch.ops.aten

_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)
# Where each product has its input, its weight, and the weight's axis of outputs.
_PRODUCTS = {**dict.fromkeys((*_CONVOLUTIONS, aten.linear), (0, 1, 0)), aten.addmm: (1, 2, 1)}
_SMALLEST_SCALE = 2.0**-40


class _NotFinite(Exception):
    """Its argument is the observer that met such a value."""


class _ActivationObserver(pt2e.HistogramObserver):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() and not torch.isfinite(x.max().float() - x.min().float()):
            raise _NotFinite(self)
        return super().forward(x)


class _WeightObserver(pt2e.PerChannelMinMaxObserver):
    """Also keeps in range the sums of two and of four weights whose products AVX2's byte multiply adds as int16."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        if not weight.isfinite().all():
            raise _NotFinite(self)
        summed = 1 - self.ch_axis
        pairs = weight.narrow(summed, 0, weight.shape[summed] // 2 * 2).unflatten(summed, (-1, 2)).sum(summed + 1)
        super().forward(pairs)
        if weight.shape[summed] % 8 == 0:
            eights = weight.unflatten(summed, (-1, 2, 2, 2))
            for part in (eights.clamp(min=0), eights.clamp(max=0)):  # The margin is for rounding four weights.
                super().forward(part.sum((summed + 1, summed + 3)).flatten(summed, summed + 1) * (127.5 / 126))
        return super().forward(weight)


_ACTIVATION = marking.QuantizationSpec(
    torch.uint8, _ActivationObserver.with_args(eps=_SMALLEST_SCALE), 0, 255, torch.per_tensor_affine
)
_WEIGHTS = [
    marking.QuantizationSpec(
        torch.int8, _WeightObserver.with_args(eps=_SMALLEST_SCALE), -127, 127, torch.per_channel_symmetric, axis
    )
    for axis in (0, 1)
]


def _packet(node: torch.fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _module_path(node: torch.fx.Node) -> str:
    return next(reversed((node.meta.get("nn_module_stack") or {"": ("",)}).values()))[0]


def _annotate(node: torch.fx.Node, inputs: dict[torch.fx.Node, Any], output: Any = None) -> None:
    annotation = marking.QuantizationAnnotation(inputs, output, _annotated=True)
    earlier = node.meta.setdefault("quantization_annotation", annotation)
    earlier.input_qspec_map.update(inputs)


class _Quantizer(marking.Quantizer):
    """Quantizes what a product reads, and leaves its result in float for whatever is fused after it."""

    def __init__(self, kept: frozenset[str]) -> None:
        super().__init__()
        self._kept = kept

    def annotate(self, model: torch.fx.GraphModule) -> torch.fx.GraphModule:
        varying: set[torch.fx.Node] = set()
        for node in model.graph.nodes:
            if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
            if _packet(node) not in _PRODUCTS or _module_path(node) in self._kept:
                continue
            x_place, weight_place, axis = _PRODUCTS[_packet(node)]
            x, weight = node.args[x_place], node.args[weight_place]
            if x not in varying or weight in varying:
                continue
            if (dtype := x.meta["val"].dtype) != torch.float32:
                where = _module_path(node) or "the model"
                raise ArgumentError(f"static quantization needs float32 layers, but {where} works in {dtype}")
            _annotate(node, {x: _ACTIVATION, weight: _WEIGHTS[axis]})
            if _packet(node) in _CONVOLUTIONS:
                self._keep_narrow(x)
        return model

    def _keep_narrow(self, x: torch.fx.Node) -> None:
        """A residual add reads the bytes that the convolution does, and a max pooling before it works on bytes."""
        for user in x.users:
            is_addend = _packet(user) is aten.add or (_packet(user) is aten.add_ and user.args[0] is not x)
            if is_addend and _module_path(user) not in self._kept:
                _annotate(user, {x: _ACTIVATION})
        if _packet(x) is aten.max_pool2d and _module_path(x) not in self._kept:
            _annotate(x, {x.args[0]: _ACTIVATION}, marking.SharedQuantizationSpec((x.args[0], x)))

    def validate(self, model: torch.fx.GraphModule) -> None:
        """Any annotation that `annotate` makes can be run."""


def _capture(model: torch.nn.Module, batch: Batch) -> torch.fx.GraphModule:
    """Leaves open every size that the model does, so that later batches and the export may have other shapes."""
    shapes = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves(batch):
        if isinstance(leaf, torch.Tensor):
            shapes[leaf] = dict.fromkeys(range(leaf.dim()), torch.export.Dim.AUTO)
    try:
        with sizes_of_one_kept_open():
            return torch.export.export(model, *batch, dynamic_shapes=shapes).module()
    except Exception:  # It may still export with fixed sizes.
        try:
            return torch.export.export(model, *batch).module()
        except Exception as error:
            reason = str(error).strip().split("\n")[0]
            raise ExportError(f"the model cannot be captured with the first calibration batch: {reason}") from error


def _observed(prepared: torch.fx.GraphModule, observer: torch.nn.Module) -> str:
    node = next(
        n for n in prepared.graph.nodes if n.op == "call_module" and prepared.get_submodule(n.target) is observer
    )
    part = "weight" if isinstance(observer, _WeightObserver) else "input"
    return f"the {part} of {_module_path(next(iter(node.users))) or 'the model'}"


def quantize_graph(model: torch.nn.Module, calibration: Any, kept: frozenset[str]) -> torch.nn.Module:
    batches = batches_of(calibration)
    first = next(batches)
    prepared = prepare_pt2e(_capture(model, first), _Quantizer(kept))
    for number, (args, kwargs) in enumerate(itertools.chain([first], batches)):
        try:
            with blaming_batch(number):
                prepared(*args, **kwargs)
        except _NotFinite as found:
            where = _observed(prepared, found.args[0])
            raise ArgumentError(f"the range of {where} is not finite on calibration batch {number}") from None
    for module in prepared.modules():
        if isinstance(module, _ActivationObserver) and module.min_val > module.max_val:
            raise ArgumentError(f"the calibration data is empty: no value reached {_observed(prepared, module)}")
    quantized = convert_pt2e(prepared)
    _locate_new_nodes(quantized.graph)
    # torchao's own versions always raise, though scripts and enclosing modules call them by habit.
    quantized.train = types.MethodType(_train, quantized)
    quantized.eval = types.MethodType(torch.nn.Module.eval, quantized)
    quantized.training = False
    return quantized


def _locate_new_nodes(graph: torch.fx.Graph) -> None:
    """torchao's own nodes take the module and line of what reads them, for profiles and errors."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and "quantize" in str(node.target):
            for neighbour in (*node.all_input_nodes, *node.users):
                if neighbour.op == "call_function" and neighbour.meta.get("stack_trace"):
                    node.meta.update({key: neighbour.meta.get(key) for key in ("stack_trace", "nn_module_stack")})


def _train(module: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    if mode:
        raise ArgumentError("a statically quantized model cannot be trained")
    return module
