"""Deciding which tensors are stored. Every other one is computed inside the kernels that read it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.index import (
    Var,
    Variable,
    estimate,
    flatten,
    stride_of,
    unflatten,
    variables_of,
)
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction, Epilogue
from torchkiln.lowering.ir.rewrite import certain_children, has_loop, loads_in, walk
from torchkiln.lowering.ir.routine import Action, Routine
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.tensor import Computed, Node, Tensor, tensor_of
from torchkiln.lowering.kernels.interface import JoinedKernel
from torchkiln.lowering.passes.graph import Graph

# Inlining saves a pass over memory, and costs repeated arithmetic, registers and compile time.
_MOST_OPERANDS = 14  # IREE allows 32 bindings to a dispatch, and in-place order may take 8 more
_MOST_OPERATIONS = 500  # past this, LLVM's time and spilled registers cost more than the pass
_CHEAP = 5  # operations worth repeating for each reader: about the time of one element's trip through a cache
_CHEAP_WITHOUT_READING = 24  # the same for masks and ramps, which as stored tensors would add traffic
_FUNCTION = 20  # operations that exp and its kin expand to
_LONGEST_ROW = 1 << 13  # elements; a longer row has left the first cache before its statistic is used
_FREE = frozenset([Opcode.CONST, Opcode.LOAD, Opcode.INDEX])


class Access(NamedTuple):
    kernel: Node
    load: Scalar


@dataclass
class _Summary:
    """A tensor together with the operands that only it reads."""

    cost: int = 0
    full_reads: int = 0
    follows_product: bool = False
    reduced: int = 0  # the length of the longest reduction that it follows


@dataclass
class _Budget:
    """What one kernel has taken in so far."""

    operations: int = 0
    operands: set[Tensor] = field(default_factory=set)
    row_axes: frozenset[Variable] | None = None
    has_loop: bool = False


def is_plain(routine: Routine) -> bool:
    """Whether it only writes elements, so that its positions can be any loop nest."""
    return all(statement.kind is Action.STORE for statement in routine.body)


def natural_order(tensor: Computed) -> list[int]:
    """The layout that a product's kernel writes fastest."""
    order = list(range(tensor.rank))
    if isinstance(tensor, Contraction):
        order.append(order.pop(tensor.column))
    elif tensor.rank > 3:
        order[-3:-1] = order[-2], order[-3]  # attention's heads side by side, as the next product reads them
    return order


def _count(variables: Iterable[Variable]) -> int:
    return math.prod(max(estimate(axis.extent), 1) if isinstance(axis, Var) else 64 for axis in variables)


class Fusion:
    """`nest_loops` lets kernels take in reductions."""

    def __init__(self, graph: Graph, nest_loops: bool) -> None:
        self.graph, self.nest_loops = graph, nest_loops
        self.inlined: set[Node] = set()
        self.epilogues: dict[Node, Epilogue] = {}
        self.absorbed: dict[Node, Computed] = {}  # each product that has an epilogue, with the tensor that it writes
        self.between: dict[Node, JoinedKernel] = {}  # tensors that exist only inside a kernel
        self.readers: dict[Node, set[Node | None]] = defaultdict(set)  # the kernels that need each; None is the caller
        self.readers.update((node, set(readers)) for node, readers in graph.needed_whole.items())
        self._budgets: dict[Node, _Budget] = defaultdict(_Budget)
        self._accesses: dict[Node, dict[Access, bool]] = defaultdict(dict)  # True where under a guard
        self._summaries = self._summarize()
        for node in reversed(self.graph.nodes):
            self._decide(node)

    def sole_reader(self, node: Node) -> Node | None:
        return next(iter(self.readers[node])) if len(self.readers[node]) == 1 else None

    def has_kernel(self, node: Node) -> bool:
        return node in self.graph.kernels

    def join_kernels(self, kind: type[JoinedKernel], cpu: Cpu) -> None:
        kernels = self.graph.kernels
        for middle in self.graph.nodes:
            epilogue, reader = self.epilogues.get(middle), self.sole_reader(middle)
            first = kernels.get(epilogue.product if epilogue else middle)
            if first and reader in kernels and isinstance(middle, Computed) and middle not in self.absorbed:
                if joined := kind.join(first, middle, epilogue, kernels[reader], cpu):
                    kernels[reader] = self.between[middle] = joined

    def _summarize(self) -> dict[Node, _Summary]:
        users: dict[Node, int] = defaultdict(int)
        for operands in self.graph.operands.values():
            for operand in operands:
                users[operand] += 1
        summaries: dict[Node, _Summary] = defaultdict(_Summary)
        for node in self.graph.nodes:
            if self.has_kernel(node):
                summaries[node].follows_product = True
            elif isinstance(node, Computed):
                summary, size = summaries[node], estimate(node.numel)
                summary.cost = _cost(node.body)
                summary.reduced = max((_count(value.binds) for value in walk([node.body]) if value.binds), default=0)
                for source in (tensor_of(load) for load in loads_in([node.body])):
                    inner, full = summaries[source], 2 * estimate(source.numel) > size
                    private = (
                        isinstance(source, Computed) and users[source] == 1 and source not in self.graph.needed_whole
                    )
                    summary.cost += inner.cost if private and full else 0
                    summary.full_reads += full * (inner.full_reads if private and not self.has_kernel(source) else 1)
                    summary.follows_product |= private and full and inner.follows_product
                    if private and source.numel == node.numel:
                        summary.reduced = max(summary.reduced, inner.reduced)
        return summaries

    def _decide(self, node: Node) -> None:
        accesses = self._accesses.pop(node, {})
        self.readers[node].update(access.kernel for access in accesses)
        if isinstance(node, Computed) and node not in self.graph.needed_whole:
            if self.has_kernel(node):
                self._absorb(node, accesses)
            elif not self._is_kept(node) and self._worth_inlining(node, accesses):
                self.inlined.add(node)
                for access, guarded in accesses.items():
                    self._budgets[access.kernel].operands.discard(node)
                    self._read(access.kernel, [node.expanded(access.load.sizes)], guarded)
                return
        self._read(node, self.graph.expressions(node), False)

    def _is_kept(self, tensor: Computed) -> bool:
        """Portable linalg, which nests no loops, keeps what has an op of its own."""
        return tensor.is_kept or (tensor.form is not None and not self.nest_loops)

    def _read(self, reader: Node, values: Sequence[Scalar], guarded: bool) -> None:
        kernel, certain = self._budgets[reader], set(walk(values, certain_children))
        for value in walk(values):
            kernel.operations += value.op not in _FREE
            kernel.has_loop |= bool(value.binds)
            if value.op is Opcode.LOAD:
                kernel.operands.add(tensor_of(value))
                accesses, access = self._accesses[tensor_of(value)], Access(reader, value)
                accesses[access] = accesses.get(access, False) or guarded or value not in certain

    def _worth_inlining(self, tensor: Computed, accesses: dict[Access, bool]) -> bool:
        summary, cost = self._summaries[tensor], _cost(tensor.body)
        sources = {tensor_of(load) for load in loads_in([tensor.body])}
        for access in accesses:
            kernel = self._budgets[access.kernel]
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
        if isinstance(reader, Routine) and not is_plain(reader) and (summary.reduced or not reader.reads_once):
            return False
        axes = frozenset(axis for axis in getattr(reader, "axes", ()) if axis.extent != 1)
        if self.has_kernel(reader):
            rows = self.graph.kernels[reader].row_axes
            is_statistic = (
                rows is not None and load.variables <= rows and not guarded and summary.reduced <= _LONGEST_ROW
            )
            return (not summary.reduced or is_statistic) and _count(load.variables) <= estimate(tensor.numel)
        once_each = _count(axes | load.variables) <= 1.5 * estimate(tensor.numel)
        if not summary.reduced:
            return once_each
        if not self.nest_loops or not load.variables <= axes:
            return once_each and not has_loop(tensor.body)
        return once_each or (not guarded and self._is_row_statistic(tensor, reader, load, axes))

    def _is_row_statistic(self, tensor: Computed, reader: Node, load: Scalar, axes: frozenset[Variable]) -> bool:
        """Whether `reader` can compute it once for each row, just before that row's elements."""
        kernel, row = self._budgets[reader], _count(axes - load.variables)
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
        if self._budgets[reader].has_loop or reader.numel != source.numel or _loops_around(source, reader):
            return
        natural = natural_order(source)
        shape = [source.shape[axis] for axis in natural]
        offset = flatten([load.sizes[axis] for axis in natural], shape)
        strides = [stride for axis in reader.axes if (stride := stride_of(offset, axis)) is not None]
        if len(strides) < reader.rank or any(map(variables_of, strides)):
            return
        order = sorted(range(reader.rank), key=lambda axis: -estimate(strides[axis]))
        extents = [reader.shape[axis] for axis in order]
        moving = [axis for axis in order if reader.shape[axis] != 1]
        if None in self.readers[reader] and moving and moving[-1] != max(moving):
            return  # a result is row-major, so a pass of its own has to transpose it anyway
        if offset == flatten([reader.position[axis] for axis in order], extents):
            found = unflatten(flatten([source.position[axis] for axis in natural], shape), extents)
            self.absorbed[source] = reader
            self.epilogues[reader] = Epilogue(source, load, [found[order.index(a)] for a in range(reader.rank)], order)


def _cost(value: Scalar) -> int:
    return sum(_FUNCTION if inner.op is Opcode.MATH else inner.op not in _FREE for inner in walk([value]))


def _loops_around(tensor: Node, reader: Node) -> bool:
    """Whether `reader` sits in a branch or loop that `tensor` is outside of."""
    return reader.nesting > tensor.nesting
