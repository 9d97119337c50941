"""What a function works out between its dispatches: sizes, and whether its checks hold."""

from __future__ import annotations

import abc
from collections.abc import Callable

from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import Arithmetic, Value
from torchkiln.lowering.emit.builder import as_index, as_int64, integer, make, one, text
from torchkiln.lowering.emit.expressions import Expressions
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Size, Symbol
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.program import InputSize
from torchkiln.lowering.ir.scalar import Scalar
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Verify
from torchkiln.lowering.ir.tensor import Tensor
from torchkiln.lowering.ir.workgroups import WORKERS

_OUT_OF_RANGE = 11  # IREE's status code


def failure_text(kind: str, message: str) -> str:
    """The message of a failed check, marked so that our runtime finds it in IREE's."""
    return f"torchkiln:{kind}:{message}:torchkiln"


class HostValues(Expressions):
    """`dispatched` lists each dispatch with its entry point."""

    def __init__(self, addressed: Callable[[Scalar], Scalar]) -> None:
        super().__init__(Arithmetic())
        self.addressed = addressed
        self.dispatched: list[tuple[Dispatch, str]] = []

    @abc.abstractmethod
    def read(self, buffer: Buffer) -> Value:
        """Its only element."""

    def index(self, size: Size) -> ir.Value:
        return self._remembered(("as index", size), lambda _: Value(as_index(self.size(size).ir))).ir

    def bind_input_size(self, symbol: Symbol, source: InputSize, size: ir.Value) -> None:
        shifted = self.math.apply(Opcode.SUB, dtypes.int64, Value(as_int64(size)), self.size(source.offset))
        self.known[symbol] = self.math.apply(Opcode.DIV, dtypes.int64, shifted, self.size(source.factor))

    def symbol(self, symbol: Symbol) -> Value:
        if symbol is WORKERS:
            device = one("hal.devices.get", ir.Type.parse("!hal.device"), self.index(0))
            types = [self.math.type(dtypes.bool_), self.math.type(dtypes.int64)]
            query = {"category": text("hal.dispatch"), "key": text("concurrency"), "default_value": integer(1)}
            return Value(make("hal.device.query", [device], types, **query).results[1])
        if isinstance(symbol.read_from, Tensor):
            return self(self.addressed(Tensor._element(symbol.read_from, ())))
        assert symbol.formula is not None
        # A size is never negative, though its formula may be when the tensor is empty.
        return self.math.apply(Opcode.MAX, dtypes.int64, self.size(symbol.formula), self.size(0))

    def load(self, value: Scalar) -> Value:
        if not isinstance(buffer := value.detail, Buffer):
            return self(self.addressed(value))
        assert buffer.numel == 1, "the host reads only single values"
        return self.read(buffer)

    def check(self, step: Verify) -> None:
        # Unlike cf.assert, this survives every optimization level.
        for number, (kind, message) in enumerate(step.failures, 1):
            failing, _ = make("scf.if", [self(step.code.eq(number)).ir], [], 2).regions
            with self.scope(failing.blocks.append()):
                status = self.math.constant(_OUT_OF_RANGE, dtypes.int32).ir
                make("util.status.check_ok", [status], message=text(failure_text(kind, message)))
                make("scf.yield")
