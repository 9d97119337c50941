"""A portable function's body. Only state and the routines that have no named form need one of IREE's dialects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from iree.compiler import ir

from torchkiln.common.mlir_names import resource_name
from torchkiln.lowering.emit.arithmetic import Value
from torchkiln.lowering.emit.builder import (
    as_int64,
    element_type,
    index_constant,
    location,
    make,
    one,
    tensor_type,
    text,
)
from torchkiln.lowering.emit.host import Globals, Host, elements_of, load_global
from torchkiln.lowering.emit.host_values import failure_text
from torchkiln.lowering.emit.portable import linalg, soft_doubles, steps
from torchkiln.lowering.emit.portable.arithmetic import PortableArithmetic
from torchkiln.lowering.ir.dtypes import bool_, float64, int32, int64, uint64
from torchkiln.lowering.ir.index import Size, estimate
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.scalar import Scalar, const
from torchkiln.lowering.ir.steps import Buffer, Step, Steps, Verify
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.ir.tensor_steps import Loop, TensorStep

_STRIPPED = "a check of the model failed; compile with --iree-opt-strip-assertions=false to see which"
_INLINED_FLAGS = 4096  # IREE copies a mask of up to half as many into its kernels, and crashes if that is a resource
_FAR_AWAY = 1 << 40  # elements past the end of a tensor


def _single(array: np.ndarray, element: ir.Type) -> ir.Attribute:
    if isinstance(element, ir.FloatType):
        return ir.FloatAttr.get(element, float(array.item()))
    return ir.IntegerAttr.get(element, array.view(f"i{array.itemsize}").item())


def _elements(name: str, array: np.ndarray, tensor: ir.RankedTensorType) -> ir.Attribute:
    if array.size == 1:  # the host may read it, which IREE cannot fold for a resource
        return ir.DenseElementsAttr.get_splat(tensor, _single(array, tensor.element_type))
    if array.dtype == bool and array.size <= _INLINED_FLAGS:
        return ir.DenseElementsAttr.get([ir.BoolAttr.get(bool(flag)) for flag in array.flat], type=tensor)
    return elements_of(resource_name(name), array, tensor, may_be_zeros=False)


class PortableGlobals(Globals):
    """Constants stand in the functions that read them, as resources that have the weights' names."""

    def __init__(self, name: str, emulates_doubles: bool) -> None:
        super().__init__(name)
        self.math = self.portable_math = PortableArithmetic(emulates_doubles)
        self._elements: dict[Tensor, ir.Attribute] = {}

    def host(self, addressed: Callable[[Scalar], Scalar] = lambda value: value) -> Host:
        return PortableHost(self, addressed)

    def constant(self, buffer: Buffer) -> ir.Value:
        tensor = tensor_type(buffer.dims, self.math.held_as(buffer.dtype))
        if buffer in self.names:
            return load_global(self.names[buffer], tensor)
        if buffer not in self._elements:
            assert buffer.data is not None
            self._elements[buffer] = _elements(buffer.name, buffer.data(), tensor)
        return one("arith.constant", tensor, value=self._elements[buffer])


class PortableHost(Host):
    math: PortableArithmetic

    def __init__(self, shared: PortableGlobals, addressed: Callable[[Scalar], Scalar]) -> None:
        super().__init__(shared, addressed)
        self.math = shared.math
        self._failed: Scalar = const(False, bool_)  # whether one of the checks since the last op has
        self._traps: list[Value] = []  # of the block at hand

    def type_of(self, buffer: Buffer) -> ir.RankedTensorType:
        return tensor_type(buffer.dims, self.math.held_as(buffer.dtype))

    def index(self, size: Size) -> ir.Value:
        return index_constant(size) if isinstance(size, int) else super().index(size)

    def define(self, buffers: Sequence[Buffer], values: Sequence[ir.Value]) -> None:
        self.known.update(zip(buffers, map(self._with_sizes, values, buffers), strict=True))

    def _with_sizes(self, value: ir.Value, buffer: Buffer) -> ir.Value:
        """IREE does not follow dynamic sizes through control flow, so a reshape states them."""
        return value if isinstance(buffer.numel, int) else steps.isolated(value, buffer, self)

    def across_branch(self, tensors: Sequence[ir.Value], buffers: Sequence[Buffer]) -> list[ir.Value]:
        """IREE packs tensors into one allocation. Where two paths meet, it takes an offset that follows from a dynamic
        size to be the other path's fixed one. Behind a barrier, each tensor has the offset 0.
        """
        if not self.shared.has_dynamic_sizes:
            return list(tensors)
        hidden = (one("util.optimization_barrier", tensor.type, tensor) for tensor in tensors)
        pairs = zip(hidden, buffers, strict=True)
        return [
            one("flow.tensor.tie_shape", value.type, value, *self.dynamic_dims([buffer])) for value, buffer in pairs
        ]

    def step(self, step: Step) -> None:  # type: ignore[override]
        if isinstance(step, Verify):
            self._check(step)
            return
        self._set_trap()
        if isinstance(step, TensorStep):
            operands = [*map(self.tensor, step.operands)]
            with location(step.origin):
                result = steps.emit(step, self, *operands)
                self.known[step.buffer] = steps.isolated(result, step.buffer, self) if step.is_isolated else result
        elif isinstance(step, Loop):
            self._loop(step)
        else:
            super().step(step)

    def _loop(self, step: Loop) -> None:
        def carried(values: Sequence[ir.Value]) -> list[ir.Value]:
            return list(values) if step.skips_its_start else self.across_branch(values, step.outputs)

        initial = carried([*map(self.tensor, step.operands)])
        types = [value.type for value in initial]
        made = make("scf.for", [self.index(0), self.index(step.count), self.index(1), *initial], types, 1)
        with self.scope(block := made.regions[0].blocks.append(ir.IndexType.get(), *types)):
            counter, *current = block.arguments
            self.known[step.counter] = Value(as_int64(counter))
            make("scf.yield", carried(self.run(step.body, current)))
        self.define(step.outputs, list(made.results))

    def _check(self, step: Verify) -> None:
        for number, (kind, message) in enumerate(step.failures, 1):
            make("cf.assert", [self(step.code.ne(number)).ir], msg=text(failure_text(kind, message)))
        self._failed |= step.code.ne(0)

    def _set_trap(self) -> None:
        """IREE strips cf.assert from O1 on. So a failed check also reads far outside a tensor, which IREE refuses."""
        failed, self._failed = self._failed, const(False, bool_)
        if failed.op is Opcode.CONST:
            return
        place = self.index(failed.to(int64).as_index() * _FAR_AWAY)  # a fixed one would be refused at compile time

        def read_outside() -> Value:
            small = self.empty(Buffer([2], int32))  # not a constant, which the compiler would try to read itself
            return Value(one("tensor.extract", self.math.type(int32), small, place))

        with ir.Location.file(_STRIPPED, 0, 0):
            self._traps.append(self.branch(self(failed), int32, 0, read_outside, lambda: self.math.constant(0, int32)))

    def run(self, block: Steps, arguments: Sequence[ir.Value] = ()) -> list[ir.Value]:
        outer, self._traps = self._traps, []
        results = super().run(block, arguments)
        self._set_trap()
        traps, self._traps = self._traps, outer
        filled = [place for place, buffer in enumerate(block.results) if 0 not in buffer.dims]
        if traps and filled:
            smallest = min(filled, key=lambda place: estimate(block.results[place].numel))
            # IREE would run what follows a loop together with the checks, even if they share an input with that loop.
            has_loop = any(isinstance(step, Loop) for step in block.steps)
            for place in filled if has_loop else [smallest]:
                results[place] = self._after(traps, results[place], block.results[place])
        return results

    def _after(self, traps: Sequence[Value], result: ir.Value, buffer: Buffer) -> ir.Value:
        """`result`, by a way that keeps the compiler from dropping the `traps` as unread."""
        code = functools.reduce(functools.partial(self.math.apply, Opcode.OR, int32), traps)
        passed = self.math.apply(Opcode.EQ, int32, code, self.math.constant(0, int32))

        def element(given: ir.Value, _: ir.Value) -> ir.Value:
            return self.math.select(passed, Value(given), self.math.constant(0, buffer.dtype), buffer.dtype).ir

        return linalg.generic([result], self.empty(buffer), [linalg.first_loops(len(buffer.dims))], 0, element)

    def retyped(self, value: ir.Value, source: Buffer, target: Buffer) -> ir.Value:
        if source.dtype.is_complex != target.dtype.is_complex:
            return (self._parts if source.dtype.is_complex else self._whole)(value, target)
        wanted = self.type_of(target)
        return value if value.type == wanted else one("tensor.cast", wanted, value)

    def returned(self, value: ir.Value, source: Buffer, target: Buffer) -> ir.Value:
        if target.dtype is not float64 or not self.math.emulates_doubles:
            return self.retyped(value, source, target)
        native = PortableArithmetic(emulates_doubles=False)
        start = one("tensor.empty", tensor_type((), float64))
        return linalg.generic(
            [value], start, [[]], 0, lambda bits, _: native.by_formula(soft_doubles.as_native, uint64, [Value(bits)]).ir
        )

    def _parts(self, numbers: ir.Value, target: Buffer) -> ir.Value:
        def part(number: ir.Value, _: ir.Value) -> ir.Value:
            real, imaginary = (
                Value(one(f"complex.{name}", element_type(target.dtype), number)) for name in ("re", "im")
            )
            which = Value(as_int64(linalg.loop_index(len(target.dims) - 1)))
            is_real = self.math.apply(Opcode.EQ, int64, which, self.math.constant(0, int64))
            return self.math.select(is_real, real, imaginary, target.dtype).ir

        return linalg.generic([numbers], self.empty(target), [linalg.first_loops(len(target.dims) - 1)], 0, part)

    def _whole(self, parts: ir.Value, target: Buffer) -> ir.Value:
        def number(_: ir.Value) -> ir.Value:
            position = [linalg.loop_index(axis) for axis in range(len(target.dims))]
            both = (
                one("tensor.extract", linalg.element_of(parts), parts, *position, index_constant(k)) for k in (0, 1)
            )
            return one("complex.create", element_type(target.dtype), *both)

        return linalg.generic([], self.empty(target), [], 0, number)
