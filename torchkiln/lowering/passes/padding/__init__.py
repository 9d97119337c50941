"""Computes only the tokens of a padded batch that a result depends on.

Layers other than attention treat each token by itself. A token matters if some query sees it as a key, or if the end of
the model reads it: by its position, by an index, or with a weight that is not zero. Each call works those out from its
masks, and lists them. The tensors in between then have a row for each listed token, and nothing is copied:
attention and the end of the model read a token's row through a table. In a backward pass, the gradients of all other
tokens are zero, so they have no rows either, and sums over the batch leave them out.
"""

from __future__ import annotations

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.attention import Attention, Softmax
from torchkiln.lowering.ir.index import estimate, product
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.program import Block, Branch
from torchkiln.lowering.kernels.attention import FusedAttention, fits_a_kernel
from torchkiln.lowering.kernels.attention_gradients import FusedAttentionGradients
from torchkiln.lowering.passes.graph import Graph
from torchkiln.lowering.passes.padding.demand import Demand
from torchkiln.lowering.passes.padding.masks import Masks, Sources
from torchkiln.lowering.passes.padding.packing import Packing, choose_packed
from torchkiln.lowering.passes.padding.tokens import Tokens
from torchkiln.lowering.passes.padding.zeros import Zeros

_LEAST_TOKENS = 24  # in the example; for fewer, finding the padding costs more than it can save
_LEAST_WORK = 20_000_000  # multiply-adds, likewise


def skip_padding(plain: Graph, block: Block, cpu: Cpu, is_last_chance: bool) -> bool:
    """Returns whether it has changed the graph.

    Attention that is still products around a softmax may yet be recognised, so it counts only at the last chance.
    """
    attentions = [node for node in plain.nodes if isinstance(node, Attention)]
    if not all(node.rank > 2 and fits_a_kernel(node) for node in attentions):
        return False
    has_softmax = is_last_chance and any(isinstance(node, Softmax) and node.rank > 2 for node in plain.nodes)
    if not (attentions or has_softmax) or any(isinstance(node, Branch) for node in plain.nodes):
        return False
    # In this graph, attention reads its operands directly.
    graph = Graph(block, lambda node: FusedAttention.match(node, cpu) or FusedAttentionGradients.match(node, cpu))
    sources = Sources(graph)
    for shape in sources.padded_batches():
        if 0 in shape or estimate(shape[0] * shape[1]) < _LEAST_TOKENS:
            continue
        zeros = Zeros(Masks(sources, Tokens(*shape)))
        demand = Demand(zeros)
        packed = choose_packed(demand)
        products = [each for each in packed if isinstance(each, Contraction)]
        work = sum(estimate(product([each.numel, *(axis.extent for axis in each.depth)])) for each in products)
        if work >= _LEAST_WORK and demand.relies_on_a_mask:
            Packing(demand, packed).apply(block)
            return True
    return False
