"""Deciding which tensors are stored. Every other one is computed inside the kernels that read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torchkiln.lowering.ir.index import Size, Symbol, atoms_of, estimate, flatten, product, stride_of, unflatten
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.program import Block, Branch, Check
from torchkiln.lowering.ir.rewrite import certain_children, has_loop, loads_in, sizes_in, walk
from torchkiln.lowering.ir.routine import Routine, values_in
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor

_MOST_OPERANDS = 14  # IREE allows 32 bindings to a dispatch
_MOST_OPERATIONS = 500
_CHEAP = 5  # operations worth repeating to save a pass over memory
_CHEAP_WITHOUT_READING = 24
_LONGEST_ROW = 1 << 13  # a row that is read again should still be in cache
_FREE = frozenset(["const", "load", "index"])


class Recipe(Protocol):
    """How a kernel of its own reads a product's operands. What it reads often must be in memory."""

    reads_often: list[Scalar]
    reads_once: list[Scalar]


class Access(NamedTuple):
    kernel: Node
    load: Scalar


@dataclass
class Epilogue:
    """A stored tensor that is computed from a product's elements as they leave its kernel."""

    product: Computed
    load: Scalar  # how the tensor's body reads the product
    position: list[Size]  # the tensor's position, in the product's axes
    order: list[int]  # the tensor's axes, outermost first, in the order that the product writes them


@dataclass
class _Summary:
    """A tensor together with the operands that only it reads."""

    cost: int = 0
    full_reads: int = 0
    follows_product: bool = False
    reduced: int = 0  # the length of the longest reduction that it follows


@dataclass
class _Kernel:
    operations: int = 0
    operands: set[Tensor] = field(default_factory=set)
    row_axes: frozenset[Any] | None = None
    has_loop: bool = False


def is_plain(routine: Routine) -> bool:
    """Whether it only writes elements, so that its positions can be any loop nest."""
    return all(statement.kind == "store" for statement in routine.body)


def natural_order(tensor: Computed) -> list[int]:
    """The layout that a product's kernel writes fastest."""
    order = list(range(tensor.rank))
    if isinstance(tensor, Contraction):
        order.append(order.pop(tensor.column))
    elif tensor.rank > 3:
        order[-3:-1] = order[-2], order[-3]  # attention's heads side by side, as the next product reads them
    return order


def _size_sources(sizes: Iterable[Size]) -> list[Tensor]:
    found: list[Tensor] = []
    for atom in (atom for size in sizes for atom in atoms_of(size)):
        if isinstance(atom, Symbol) and atom.source is not None:
            found += [atom.source] if isinstance(atom.source, Tensor) else _size_sources([atom.source])
        elif hasattr(atom, "value"):
            found += [load.detail for load in loads_in([atom.value])] + _size_sources(sizes_in([atom.value]))
    return found


def _count(variables: Iterable[Any]) -> int:
    extents = (getattr(variable, "extent", None) for variable in variables)
    return product(64 if extent is None else max(estimate(extent), 1) for extent in extents)


class Fusion:
    """`recipe_for` gives the products their own kernels; `nest_loops` lets kernels take in reductions."""

    def __init__(self, block: Block, recipe_for: Callable[[Node], Recipe | None], nest_loops: bool) -> None:
        self.recipe_for, self.nest_loops = recipe_for, nest_loops
        self.recipes: dict[Node, Recipe] = {}
        self.inlined: set[Node] = set()
        self.epilogues: dict[Node, Epilogue] = {}
        self.stored: set[Node] = set()
        self.readers: dict[Node, set[Node | None]] = defaultdict(set)  # the kernels that need each; None is the caller
        self.operands: dict[Node, list[Node]] = {}
        self._discover(block)
        self.nodes = sorted(self.operands, key=lambda node: node.serial)
        self._kernels: dict[Node, _Kernel] = defaultdict(_Kernel)
        self._accesses: dict[Node, dict[Access, bool]] = defaultdict(dict)  # True where under a guard
        self._summaries = self._summarize()
        for node in reversed(self.nodes):
            self._decide(node)

    def sole_reader(self, node: Node) -> Node | None:
        return next(iter(self.readers[node])) if len(self.readers[node]) == 1 else None

    def has_kernel(self, node: Node) -> bool:
        return node in self.recipes

    def expressions(self, node: Node) -> list[Scalar]:
        if node in self.recipes:
            return [*self.recipes[node].reads_often, *self.recipes[node].reads_once]
        if isinstance(node, Computed):
            return [node.body]
        if isinstance(node, Check) and isinstance(node.code, Scalar):
            return [node.code]
        return values_in(node.body) if isinstance(node, Routine) else []

    def _whole_operands(self, node: Node) -> list[Node]:
        """What `node` needs in memory, whatever it costs."""
        if isinstance(node, Routine):
            return [initial for initial in node.outputs.values() if initial]
        if isinstance(node, Branch):
            return [*node.operands, *(needed for block in node.blocks for needed in (*block.results, *block.checks))]
        if isinstance(node, Check):
            return [node.code] if isinstance(node.code, Tensor) else []
        if node in self.recipes:
            return [load.detail for load in loads_in(self.recipes[node].reads_often)]
        return [node.producer] if isinstance(node, Tensor) and node.producer else []

    def _discover(self, block: Block) -> None:
        pending: list[Node] = [*block.results, *block.checks]
        self.stored.update(pending)
        for node in pending:
            self.readers[node].add(None)
        while pending:
            node = pending.pop()
            if node in self.operands:
                continue
            if recipe := self.recipe_for(node):
                self.recipes[node] = recipe
            values = self.expressions(node)
            shapes = [getattr(owner, "shape", ()) for owner in (node, *getattr(node, "outputs", ()))]
            shapes += [[getattr(variable, "extent", 0) for variable in value.variables] for value in values]
            symbols = [atom.index for size in sizes_in(values) for atom in atoms_of(size) if isinstance(atom, Symbol)]
            whole = self._whole_operands(node) + _size_sources([*symbols, *(s for shape in shapes for s in shape)])
            self.stored.update(whole)
            for operand in whole:
                self.readers[operand].add(node)
            read = [load.detail for load in loads_in(values) if load.detail.producer is not node]
            self.operands[node] = list(dict.fromkeys(whole + read))
            pending += self.operands[node]

    def _summarize(self) -> dict[Node, _Summary]:
        users: dict[Node, int] = defaultdict(int)
        for operands in self.operands.values():
            for operand in operands:
                users[operand] += 1
        summaries: dict[Node, _Summary] = defaultdict(_Summary)
        for node in self.nodes:
            if self.has_kernel(node):
                summaries[node].follows_product = True
            elif isinstance(node, Computed):
                summary, size = summaries[node], estimate(node.numel)
                summary.cost = _cost(node.body)
                summary.reduced = max((_count(value.binds) for value in walk([node.body]) if value.binds), default=0)
                for source in (load.detail for load in loads_in([node.body])):
                    inner, full = summaries[source], 2 * estimate(source.numel) > size
                    private = isinstance(source, Computed) and users[source] == 1 and source not in self.stored
                    summary.cost += inner.cost if private and full else 0
                    summary.full_reads += full * (inner.full_reads if private and not self.has_kernel(source) else 1)
                    summary.follows_product |= private and full and inner.follows_product
                    if private and source.numel == node.numel:
                        summary.reduced = max(summary.reduced, inner.reduced)
        return summaries

    def _decide(self, node: Node) -> None:
        accesses = self._accesses.pop(node, {})
        self.readers[node].update(access.kernel for access in accesses)
        if isinstance(node, Computed) and node not in self.stored:
            if self.has_kernel(node):
                self._absorb(node, accesses)
            elif not node.is_kept and self._worth_inlining(node, accesses):
                self.inlined.add(node)
                for access, guarded in accesses.items():
                    self._kernels[access.kernel].operands.discard(node)
                    self._read(access.kernel, [node.expanded(access.load.sizes)], guarded)
                return
        self._read(node, self.expressions(node), False)

    def _read(self, reader: Node, values: Sequence[Scalar], guarded: bool) -> None:
        kernel, certain = self._kernels[reader], set(walk(values, certain_children))
        for value in walk(values):
            kernel.operations += value.op not in _FREE
            kernel.has_loop |= bool(value.binds)
            if value.op == "load":
                kernel.operands.add(value.detail)
                accesses, access = self._accesses[value.detail], Access(reader, value)
                accesses[access] = accesses.get(access, False) or guarded or value not in certain

    def _worth_inlining(self, tensor: Computed, accesses: dict[Access, bool]) -> bool:
        summary, cost = self._summaries[tensor], _cost(tensor.body)
        sources = {load.detail for load in loads_in([tensor.body])}
        for access in accesses:
            kernel = self._kernels[access.kernel]
            too_large = kernel.operations + cost > _MOST_OPERATIONS and cost > 0
            if too_large or len(kernel.operands | sources) > _MOST_OPERANDS or len(accesses) > 64:
                return False
            if isinstance(access.kernel, Routine) and not sources.isdisjoint(access.kernel.outputs.values()):
                return False  # it would read what the routine is overwriting
            takes_no_loop = access.kernel in self.epilogues or (kernel.has_loop and not self.nest_loops)
            if _loops_around(tensor, access.kernel) or (takes_no_loop and has_loop(tensor.body)):
                return False
        limit = _CHEAP if summary.full_reads else _CHEAP_WITHOUT_READING
        cheap = summary.cost <= limit and summary.full_reads <= 1
        if cheap and not summary.follows_product and not summary.reduced:
            return True
        if len(accesses) != 1:
            return False
        (((reader, load), guarded),) = accesses.items()
        if isinstance(reader, Routine) and not is_plain(reader):
            return False
        axes = frozenset(axis for axis in getattr(reader, "axes", ()) if axis.extent != 1)
        if self.has_kernel(reader):
            return not summary.reduced and _count(load.variables) <= estimate(tensor.numel)
        once_each = _count(axes | load.variables) <= 1.5 * estimate(tensor.numel)
        if not summary.reduced:
            return once_each
        if not self.nest_loops or not load.variables <= axes:
            return once_each and not has_loop(tensor.body)
        return once_each or (not guarded and self._is_row_statistic(tensor, reader, load, axes))

    def _is_row_statistic(self, tensor: Computed, reader: Node, load: Scalar, axes: frozenset[Any]) -> bool:
        """Whether `reader` can compute it once for each row, just before that row's elements."""
        kernel, row = self._kernels[reader], _count(axes - load.variables)
        is_row_long = row <= 4 * self._summaries[tensor].reduced <= 16 * row
        if _count(load.variables) > estimate(tensor.numel) or row > _LONGEST_ROW or not is_row_long:
            return False
        if kernel.row_axes not in (None, load.variables):
            return False
        kernel.row_axes = load.variables
        return True

    def _absorb(self, source: Computed, accesses: dict[Access, bool]) -> None:
        if len(accesses) != 1:
            return
        (((reader, load), guarded),) = accesses.items()
        if guarded or not isinstance(reader, Computed) or self.has_kernel(reader) or reader in self.epilogues:
            return
        if self._kernels[reader].has_loop or reader.numel != source.numel or _loops_around(source, reader):
            return
        natural = natural_order(source)
        shape = [source.shape[axis] for axis in natural]
        offset = flatten([load.sizes[axis] for axis in natural], shape)
        strides = [stride_of(offset, axis) for axis in reader.axes]
        if any(stride is None or getattr(stride, "variables", None) for stride in strides):
            return
        order = sorted(range(reader.rank), key=lambda axis: -estimate(strides[axis]))
        extents = [reader.shape[axis] for axis in order]
        moving = [axis for axis in order if reader.shape[axis] != 1]
        if None in self.readers[reader] and moving and moving[-1] != max(moving):
            return  # a result is row-major, so a pass of its own has to transpose it anyway
        if offset == flatten([reader.position[axis] for axis in order], extents):
            found = unflatten(flatten([source.position[axis] for axis in natural], shape), extents)
            self.epilogues[reader] = Epilogue(source, load, [found[order.index(a)] for a in range(reader.rank)], order)


def _cost(value: Scalar) -> int:
    return sum(inner.op not in _FREE for inner in walk([value]))


def _loops_around(tensor: Node, reader: Node) -> bool:
    """Whether `reader` sits in a branch or loop that `tensor` is outside of."""
    return reader.nesting > tensor.nesting
