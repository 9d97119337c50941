"""Emitting a function's steps: dispatches, control flow and checks, on tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from torchkiln.common import withheld
from torchkiln.common.mlir_names import TUNED, resource_name
from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import location, make, one, segments, tensor_type, text
from torchkiln.lowering.emit.executables import Body, Interface, emit_executable, kernel_name
from torchkiln.lowering.emit.host_values import HostValues
from torchkiln.lowering.ir.index import product
from torchkiln.lowering.ir.program import Parameter
from torchkiln.lowering.ir.routine import Routine
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Blank, Buffer, Control, Dispatch, Step, Steps, Verify
from torchkiln.lowering.ir.tensor import Tensor

_SMALLEST_WITHHELD = 64 << 10  # bytes
_GLANCE = 4096  # bytes that are enough to tell most tensors from zeros


def is_zeros(array: np.ndarray) -> bool:
    """Such as a cache, or Adam's moments."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return not data[:_GLANCE].any() and not data.any()


def elements_of(name: str, array: np.ndarray, tensor: ir.RankedTensorType, may_be_zeros: bool) -> ir.Attribute:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if may_be_zeros and is_zeros(array):
        kind = ir.FloatAttr if isinstance(tensor.element_type, ir.FloatType) else ir.IntegerAttr
        return ir.DenseElementsAttr.get_splat(tensor, kind.get(tensor.element_type, 0))
    return ir.DenseResourceElementsAttr.get_from_buffer(data, name, tensor, array.itemsize)


def parameter_text(parameter: Parameter) -> str:
    """The attribute that names one of IREE's parameters, without its type."""
    # Escaped twice, because IREE prints this attribute without escaping, and the module is printed once.
    parts = (str(ir.StringAttr.get(part))[1:-1] for part in (parameter.scope, parameter.key) if part)
    return f"#flow.parameter.named<{'::'.join(str(ir.StringAttr.get(p)) for p in parts)}>"


class Globals:
    """The module, and what its functions share: constants and executables."""

    def __init__(self, name: str) -> None:
        self.module = ir.Module.create()
        self.module.operation.attributes["sym_name"] = text(name)
        self.names: dict[Tensor, str] = {}  # of the global that holds each buffer
        self.has_dynamic_sizes = False
        self.portable_math: Arithmetic | None = None  # that executables use, unless they are for one CPU
        self.bodies: dict[Routine, Body] = {}
        self._executables: dict[str, str] = {}

    def host(self, addressed: Callable[[Scalar], Scalar] = lambda value: value) -> Host:
        return Host(self, addressed)

    def _initial_value(
        self, name: str, make_array: Callable[[], np.ndarray], tensor: ir.RankedTensorType, mutable: bool
    ) -> dict[str, ir.Attribute]:
        """A large one may go around the compiler, unless IREE's own code generator may want to read it."""
        size = math.prod(tensor.shape) * -(-tensor.element_type.width // 8)
        may_wait = TUNED in self.module.operation.attributes and not (mutable and is_zeros(make_array()))
        if may_wait and size >= _SMALLEST_WITHHELD and (place := withheld.withhold([(0, size, make_array)], size)):
            return {withheld.ATTRIBUTE: ir.DenseI64ArrayAttr.get(place)}
        return {"initial_value": elements_of(name, make_array(), tensor, may_be_zeros=mutable)} if size else {}

    def declare(
        self,
        name: str,
        initial: np.ndarray | Callable[[], np.ndarray] | Parameter | None,
        tensor: ir.RankedTensorType,
        mutable: bool = False,
        label: str = "",
    ) -> None:
        """`label` is the model's name for the tensor."""
        attributes: dict[str, Any] = {"is_mutable": ir.UnitAttr.get()} if mutable else {}
        if isinstance(initial, Parameter):
            attributes["initial_value"] = ir.Attribute.parse(f"{parameter_text(initial)} : {tensor}")
        elif initial is not None:
            make_array = initial if callable(initial) else lambda: initial
            attributes |= self._initial_value(resource_name(label or name), make_array, tensor, mutable)
        with ir.InsertionPoint.at_block_begin(self.module.body):
            make(
                "util.global",
                sym_name=text(name),
                sym_visibility=text("private"),
                type=ir.TypeAttr.get(tensor),
                **attributes,
            )

    def constant(self, buffer: Buffer) -> ir.Value:
        tensor = tensor_type(buffer.dims, buffer.dtype)
        if buffer not in self.names:
            assert buffer.is_constant
            self.names[buffer] = f"constant{len(self.names)}"
            self.declare(self.names[buffer], buffer.parameter or buffer.data, tensor)
        return load_global(self.names[buffer], tensor)

    def executable(self, step: Dispatch, interface: Interface) -> str:
        if interface.digest not in self._executables:
            name = kernel_name(step, len(self._executables))
            self._executables[interface.digest] = name
            with ir.InsertionPoint.at_block_begin(self.module.body):
                emit_executable(name, step.routine, interface, self.portable_math)
        return self._executables[interface.digest]


def load_global(name: str, tensor: ir.Type) -> ir.Value:
    return one("util.global.load", tensor, **{"global": ir.FlatSymbolRefAttr.get(name)})


def store_global(name: str, value: ir.Value) -> None:
    make("util.global.store", [value], **{"global": ir.FlatSymbolRefAttr.get(name)})


class Host(HostValues):
    """Emits one function's body."""

    def __init__(self, shared: Globals, addressed: Callable[[Scalar], Scalar] = lambda value: value) -> None:
        super().__init__(addressed)
        self.shared = shared

    def type_of(self, buffer: Buffer) -> ir.RankedTensorType:
        return tensor_type(buffer.room, buffer.dtype)

    def dynamic_dims(self, buffers: Sequence[Any]) -> list[ir.Value]:
        return [self.index(size) for buffer in buffers for size in buffer.room if not isinstance(size, int)]

    def empty(self, buffer: Buffer) -> ir.Value:
        return one("tensor.empty", self.type_of(buffer), *self.dynamic_dims([buffer]))

    def _blank(self, buffer: Any) -> Buffer:
        blank = Buffer(buffer.dims, buffer.dtype)
        self.known[blank] = self.empty(blank)
        return blank

    def tensor(self, buffer: Any) -> ir.Value:
        if buffer not in self.known:
            self.known[buffer] = self.empty(buffer) if 0 in buffer.dims else self.shared.constant(buffer)
        return self.known[buffer]

    def read(self, buffer: Buffer) -> Value:
        origin = [self.index(0)] * len(buffer.dims)
        return Value(one("tensor.extract", self.math.type(buffer.dtype), self.tensor(buffer), *origin))

    def run(self, block: Steps, arguments: Sequence[ir.Value] = ()) -> list[ir.Value]:
        self.define(block.arguments[: len(arguments)], arguments)
        for step in block.steps:
            self.step(step)
        return [self.tensor(buffer) for buffer in block.results]

    def define(self, buffers: Sequence[Buffer], values: Sequence[ir.Value]) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            dims = self.dynamic_dims([buffer])
            self.known[buffer] = one("flow.tensor.tie_shape", value.type, value, *dims) if dims else value

    def retyped(self, value: ir.Value, source: Buffer, target: Buffer) -> ir.Value:
        """The same bytes as `target`'s type."""
        wanted = tensor_type(target.dims, target.dtype)
        if value.type == wanted:
            return value
        before, after = self.dynamic_dims([source]), self.dynamic_dims([target])
        name = "flow.tensor.reshape" if source.dtype is target.dtype else "flow.tensor.bitcast"
        return one(name, wanted, value, *before, *after, operandSegmentSizes=segments(1, len(before), len(after)))

    def returned(self, value: ir.Value, source: Buffer, target: Buffer) -> ir.Value:
        """A result as its caller gets it."""
        return self.retyped(value, source, target)

    @functools.singledispatchmethod
    def step(self, step: Step) -> None:
        raise NotImplementedError

    @step.register
    def _unwritten(self, step: Blank) -> None:
        self.known[step.buffer] = self.empty(step.buffer)

    @step.register
    def _dispatch(self, step: Dispatch) -> None:
        routine, interface = step.routine, Interface(step, self.shared.bodies)
        with location(routine.origin):
            name = self.shared.executable(step, interface)
            operands = [
                *interface.inputs,
                *(routine.outputs[buffer] or self._blank(buffer) for buffer in interface.updated),
            ]
            results: list[Any] = [*interface.updated, *interface.fresh]
            arguments = [*map(self.tensor, operands), *(self.index(symbol.index) for symbol in interface.symbols)]
            groups = (
                [self.index(product(routine.shape))],
                arguments,
                self.dynamic_dims(operands),
                self.dynamic_dims(results),
            )
            tied = [*range(len(interface.inputs), len(operands)), *[-1] * len(interface.fresh)]
            dispatch = make(
                "flow.dispatch",
                [value for group in groups for value in group],
                [self.type_of(buffer) for buffer in results],
                entry_points=ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
                tied_operands=ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), place) for place in tied]),
                operandSegmentSizes=segments(*map(len, groups)),
            )
        self.known.update(zip(results, dispatch.results, strict=True))
        self.dispatched.append((step, name))

    @step.register
    def _verify(self, step: Verify) -> None:
        self.check(step)

    def _results_as(self, block: Steps, arguments: Sequence[ir.Value], wanted: Sequence[Buffer]) -> list[ir.Value]:
        results = zip(self.run(block, arguments), block.results, wanted, strict=True)
        return self.across_branch([self.retyped(*triple) for triple in results], wanted)

    def across_branch(self, tensors: Sequence[ir.Value], buffers: Sequence[Buffer]) -> list[ir.Value]:
        """Tensors that a branch or a turn of a loop hands on."""
        return list(tensors)

    @step.register
    def _control(self, step: Control) -> None:
        types = [self.type_of(buffer) for buffer in step.outputs]
        if step.is_loop:
            test, body = step.blocks
            pairs = zip(step.operands, step.outputs, strict=True)
            initial = self.across_branch([self.retyped(self.tensor(a), a, b) for a, b in pairs], step.outputs)
            made = make("scf.while", initial, types, 2)
            before, after = (region.blocks.append(*types) for region in made.regions)
            with self.scope(before):
                self.run(test, list(before.arguments))
                make("scf.condition", [self(test.results[0].stored(0).ne(0)).ir, *before.arguments])
            with self.scope(after):
                make("scf.yield", self._results_as(body, list(after.arguments), step.outputs))
        else:
            made = make("scf.if", [self(step.operands[0].stored(0).ne(0)).ir], types, 2)
            for region, block in zip(made.regions, step.blocks, strict=True):
                with self.scope(region.blocks.append()):
                    make("scf.yield", self._results_as(block, [], step.outputs))
        self.define(step.outputs, list(made.results))
