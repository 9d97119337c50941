"""A method as text: its lazy graph, with whatever the passes have decided so far. docs/debugging.md explains it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from torchkiln.lowering.ir.index import Applied, Atom, Size, Symbol, ordered_terms
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import Branch, Check
from torchkiln.lowering.ir.rewrite import walk
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Data, Scalar
from torchkiln.lowering.ir.steps import Buffer, Control, Dispatch, Steps
from torchkiln.lowering.ir.tensor import Computed, Constant, Node, Tensor, tensor_of
from torchkiln.lowering.passes.pipeline import Lowering

_LONGEST = 40  # operations; a longer expression, such as a math function's, shows only what it reads
_INFIX = {Opcode.ADD: "+", Opcode.SUB: "-", Opcode.MUL: "*", Opcode.DIV: "/", Opcode.LT: "<", Opcode.LE: "<="}


def _quoted(text: str) -> str:
    return text if text.isprintable() else repr(text)


class _Printer:
    def __init__(self, method: Lowering) -> None:
        self.method, self.graph, self.fusion = method, method.graph, method.fusion
        self.names: dict[Hashable, str] = {}
        self.counts: Counter[str] = Counter()
        self.variables: dict[Atom, str] = {}

    def name(self, node: Node) -> str:
        if node not in self.names:
            is_constant = isinstance(node, Constant) or (isinstance(node, Buffer) and node.data)
            mark = "@" if is_constant else "$" if isinstance(node, Buffer) else "%"
            self.names[node] = f"{mark}{self.counts[mark]}"
            self.counts[mark] += 1
        return self.names[node]

    def listed(self, nodes: Iterable[Node]) -> str:
        return ", ".join(map(self.name, nodes))

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Applied):
            return f"{atom.op}({self.sizes(atom.operands)})"
        if isinstance(atom, Data):
            return self.scalar(atom.value)
        if isinstance(atom, Symbol) and isinstance(atom.read_from, Node):
            return self.name(atom.read_from)
        if isinstance(atom, Symbol):
            return atom.name if atom.formula is None else f"({self.size(atom.formula)})"
        return self.variables.setdefault(atom, f"i{len(self.variables)}")

    def size(self, size: Size) -> str:
        terms = (
            "*".join([*([str(factor)] if factor != 1 or not monomial else []), *map(self.atom, monomial)])
            for monomial, factor in ordered_terms(size)
        )
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def sizes(self, sizes: Iterable[Size]) -> str:
        return ", ".join(map(self.size, sizes))

    def scalar(self, value: Scalar) -> str:
        args = [*map(self.scalar, value.args)]
        match value.op:
            case Opcode.CONST:
                return f"{value.number:.7g}" if value.dtype.is_float else str(value.number)
            case Opcode.INDEX:
                return f"({self.sizes(value.sizes)})"
            case Opcode.LOAD:
                return f"{self.name(tensor_of(value))}[{self.sizes(value.sizes)}]"
            case Opcode.CAST:
                return f"{value.dtype}({args[0]})"
            case Opcode.REDUCE:
                loops = (f"{self.atom(axis)} < {self.size(size)}" for axis, size in zip(value.loops, value.sizes))
                return f"{value.combiner}({args[0]} for {', '.join(loops)})"
            case op if op in _INFIX:
                return f"({args[0]} {_INFIX[op]} {args[1]})"
        return f"{value.op}({', '.join(args)})"

    def definition(self, tensor: Computed) -> str:
        lengths: dict[Scalar, int] = {}

        def length(value: Scalar) -> int:
            if value not in lengths:
                lengths[value] = 1 + sum(map(length, value.below))
            return lengths[value]

        self.variables = {axis: f"i{number}" for number, axis in enumerate(tensor.axes)}
        operands = self.listed(self.graph.operands[tensor])
        if tensor in self.graph.kernels:
            return f"{type(tensor).__name__.lower()}({operands})"
        if length(tensor.body) > _LONGEST:
            return f"{sum(1 for _ in walk([tensor.body]))} operations on {operands}"
        return self.scalar(tensor.body)

    def decisions(self, tensor: Computed) -> Iterator[str]:
        fusion, planner = self.fusion, self.method.planner
        if fusion and tensor in fusion.inlined:
            yield "inlined"
        elif fusion and tensor in fusion.absorbed:
            yield f"fused into {self.name(fusion.absorbed[tensor])}"
        elif fusion and tensor in fusion.between:
            yield f"inside the kernel of {self.listed(filter(None, fusion.readers[tensor]))}"
        elif fusion:
            yield "stored"
            if planner and tensor in planner.layouts:
                yield f"layout {planner.layouts[tensor].order}"
        if kernel := self.graph.kernels.get(tensor):
            yield f"kernel {kernel}"

    def node(self, node: Node) -> Iterator[str]:
        origin = node.origin
        where = " ".join(_quoted(part) for part in (origin.op, origin.module_path, origin.source) if part)
        if isinstance(node, Tensor):
            head = f"{self.name(node)}: {node.dtype}[{self.sizes(node.shape)}]"
            if isinstance(node, Computed):
                yield f"{head} {', '.join(self.decisions(node))}".rstrip() + f"    {where}"
                yield f"    = {self.definition(node)}"
            elif node.producer:
                yield f"{head} from {self.name(node.producer)}"
            else:
                slots = [slot for slot, tensor in self.method.function.state_read.items() if tensor is node]
                role = "constant" if isinstance(node, Constant) else f"state {slots[0]}" if slots else "argument"
                yield f"{head} {role}"
        elif isinstance(node, Routine | Branch | Check):
            operands = self.listed(self.graph.operands[node])
            yield f"{self.name(node)}: {type(node).__name__.lower()}({operands})    {where}"

    def steps(self, block: Steps, indent: str) -> Iterator[str]:
        for step in block.steps:
            kind = _quoted(step.kind) if isinstance(step, Dispatch) else type(step).__name__.lower()
            waits = step.waits_for if isinstance(step, Dispatch) else ()
            line = f"{indent}{self.listed(step.writes) or '()'} = {kind}"
            line += f"({self.listed(buffer for buffer in step.reads if buffer not in waits)})"
            line += f", in place of {self.listed(step.overwrites)}" if step.overwrites else ""
            yield line + (f", after {self.listed(waits)}" if waits else "")
            for inner in step.blocks if isinstance(step, Control) else ():
                yield from self.steps(inner, indent + "    ")
        if block.results:
            yield f"{indent}return {self.listed(block.results)}"

    def lines(self) -> Iterator[str]:
        function = self.method.function
        yield f"method {_quoted(function.name)}"
        for node in self.graph.nodes:
            yield from ("    " * (node.nesting + 1) + line for line in self.node(node))
        yield f"    return {self.listed(function.block.results)}"
        if self.method.plan and self.method.planner:
            for tensor, layout in self.method.planner.layouts.items():
                self.names.setdefault(layout.buffer, self.name(tensor))
            if self.method.plan.preparation:
                yield "  at load"
                yield from self.steps(Steps([], [*self.method.plan.preparation]), "    ")
            yield "  steps"
            yield from self.steps(self.method.plan.block, "    ")


def printed(method: Lowering) -> str:
    return "".join(f"{line}\n" for line in _Printer(method).lines())
