"""The nodes that a method needs, and what each of them reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from torchkiln.lowering.ir.index import Size, Symbol, Var, atoms_of
from torchkiln.lowering.ir.program import Block, Branch, Check, Repeat
from torchkiln.lowering.ir.rewrite import loads_in, sizes_in
from torchkiln.lowering.ir.routine import Routine, values_in
from torchkiln.lowering.ir.scalar import Data, Scalar
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor, tensor_of
from torchkiln.lowering.kernels.interface import Kernel


def _size_sources(sizes: Iterable[Size]) -> list[Tensor]:
    found: list[Tensor] = []
    for atom in (atom for size in sizes for atom in atoms_of(size)):
        if isinstance(atom, Symbol) and isinstance(atom.read_from, Tensor):
            found.append(atom.read_from)
        elif isinstance(atom, Symbol) and atom.formula is not None:
            found += _size_sources([atom.formula])
        elif isinstance(atom, Data):
            found += [*map(tensor_of, loads_in([atom.value])), *_size_sources(sizes_in([atom.value]))]
    return found


def _shapes(node: Node) -> list[Size]:
    outputs = node.outputs if isinstance(node, Routine | Branch) else ()
    sizes = [size for owner in (node, *outputs) if isinstance(owner, Tensor | Routine) for size in owner.shape]
    return [*sizes, node.count] if isinstance(node, Repeat) else sizes


class Graph:
    """A node that `kernel_for` gives a kernel reads what that kernel reads, and not what its definition does."""

    def __init__(self, block: Block, kernel_for: Callable[[Node], Kernel | None] = lambda _: None) -> None:
        self.kernels: dict[Node, Kernel] = {}
        self.operands: dict[Node, list[Node]] = {}
        # Who needs each node in memory, whatever that costs. None is the caller.
        self.needed_whole: dict[Node, set[Node | None]] = defaultdict(set)
        pending: list[Node] = [*block.results, *block.checks]
        for node in pending:
            self.needed_whole[node].add(None)
        while pending:
            if (node := pending.pop()) not in self.operands:
                if kernel := kernel_for(node):
                    self.kernels[node] = kernel
                self._add(node)
                pending += self.operands[node]
        self.nodes = sorted(self.operands, key=lambda node: node.serial)

    def _add(self, node: Node) -> None:
        values = self.expressions(node)
        symbols = [atom.index for size in sizes_in(values) for atom in atoms_of(size) if isinstance(atom, Symbol)]
        extents = [axis.extent for value in values for axis in value.variables if isinstance(axis, Var)]
        whole = [*self._whole_operands(node), *_size_sources([*symbols, *_shapes(node), *extents])]
        for operand in whole:
            self.needed_whole[operand].add(node)
        read = [tensor for tensor in map(tensor_of, loads_in(values)) if tensor.producer is not node]
        self.operands[node] = list(dict.fromkeys([*whole, *read]))

    def expressions(self, node: Node) -> list[Scalar]:
        if node in self.kernels:
            return [*self.kernels[node].reads_often, *self.kernels[node].reads_once]
        if isinstance(node, Computed):
            return [node.body]
        if isinstance(node, Check) and isinstance(node.code, Scalar):
            return [node.code]
        return values_in(node.body) if isinstance(node, Routine) else []

    def _whole_operands(self, node: Node) -> list[Node]:
        if isinstance(node, Routine):
            return [initial for initial in node.outputs.values() if initial]
        if isinstance(node, Branch):
            return [*node.operands, *(needed for block in node.blocks for needed in (*block.results, *block.checks))]
        if isinstance(node, Check):
            return [node.code] if isinstance(node.code, Tensor) else []
        if node in self.kernels:
            return [*map(tensor_of, loads_in(self.kernels[node].reads_often))]
        return [node.producer] if isinstance(node, Tensor) and node.producer else []

    def readers(self) -> dict[Node, list[Node | None]]:
        found: dict[Node, list[Node | None]] = defaultdict(list)
        for node, operands in self.operands.items():
            found[node] += {None} & self.needed_whole.get(node, set())
            for operand in operands:
                found[operand].append(node)
        return found


def redefine(graph: Graph, tensor: Computed, equal: Computed | None) -> bool:
    """Makes `tensor` the `equal` one, if there is one, which may read tensors that `graph` does not have yet."""
    if equal is None:
        return False
    made: dict[Node, None] = {}
    pending: list[Tensor] = [equal]
    while pending:
        if (node := pending.pop()) not in graph.operands and node not in made:
            made[node] = None
            pending += node.parts() if isinstance(node, Computed) else ()
    tensor.become(equal, sorted(made.keys() - {equal}, key=lambda node: node.serial))
    graph.operands.update({node: [] for node in made})
    return True
