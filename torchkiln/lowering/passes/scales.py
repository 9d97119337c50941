"""Moves a scale for each channel from a product's image into its weights, where those are far fewer.

A squeeze-and-excitation block scales a whole image before a convolution of one tap. That pass then falls away.
"""

from __future__ import annotations

from torchkiln.lowering.ir.dtypes import float32
from torchkiln.lowering.ir.index import estimate, product
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.tensor import Computed, Node
from torchkiln.lowering.passes.graph import Graph, redefine

_PIXELS_FOR_A_COLUMN = 2  # or more; with fewer, packing the weights on each call costs what is saved


def _with_scaled_weights(node: Contraction, readers: dict[Node, list[Node | None]]) -> Contraction | None:
    window, image = node.window, node.left.detail
    if not window or window.groups != 1 or node.dtype is not float32 or image is not window.image:
        return None
    has_one_tap = product(window.filters.shape[2:]) == 1 and not isinstance(window.filters, Computed)
    if type(image) is not Computed or readers[image] != [node] or not has_one_tap or node.right.op is not Opcode.LOAD:
        return None
    scaled, pixels = image.expanded(node.left.sizes), node.axes[2:]
    if scaled.op is not Opcode.MUL or any(each.op is not Opcode.LOAD for each in scaled.args):
        return None
    scale, values = sorted(scaled.args, key=lambda factor: len(factor.variables))
    is_large = estimate(product(axis.extent for axis in pixels)) >= _PIXELS_FOR_A_COLUMN * estimate(node.shape[1])
    if not is_large or not scale.variables.isdisjoint(pixels) or scale is values:
        return None
    return Contraction(node.shape, node.axes, node.depth, values, node.right * scale, node.column)


def move_scales(graph: Graph) -> bool:
    """Returns whether it has moved any."""
    readers = graph.readers()
    products = [node for node in graph.nodes if type(node) is Contraction]
    return any([redefine(graph, node, _with_scaled_weights(node, readers)) for node in products])
