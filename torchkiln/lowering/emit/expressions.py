"""Emitting Scalars and sizes. What depends on a lane variable comes out as a vector."""

from __future__ import annotations

import abc
import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from torchkiln.lowering.emit.arithmetic import FAST, Arithmetic, Value
from torchkiln.lowering.emit.builder import make, one
from torchkiln.lowering.ir import float8
from torchkiln.lowering.ir.dtypes import DType, bool_, int64, uint64
from torchkiln.lowering.ir.index import Applied, Atom, Size, Symbol, Var, fixed, interval, ordered_terms, stride_of
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.rewrite import certain_children, has_loop
from torchkiln.lowering.ir.scalar import Data, Scalar, identity


class Expressions(abc.ABC):
    def __init__(self, math: Arithmetic) -> None:
        self.math = math
        self.known: ChainMap[Any, Any] = ChainMap()  # the values that dominate the insertion point
        self.mask: Value | None = None  # the lanes that may touch memory

    @abc.abstractmethod
    def load(self, value: Scalar) -> Value: ...

    @abc.abstractmethod
    def symbol(self, symbol: Symbol) -> Value: ...

    def is_changing(self, value: Scalar) -> bool:
        """Whether the same expression may have another value later."""
        return False

    @contextlib.contextmanager
    def scope(self, block: ir.Block | None = None) -> Iterator[None]:
        self.known = self.known.new_child()
        with ir.InsertionPoint(block) if block is not None else contextlib.nullcontext():
            yield
        self.known = self.known.parents

    def _remembered(self, key: Any, emit: Callable[[Any], Value]) -> Value:
        for known in self.known.maps:
            if (made := known.get(key)) is not None:
                return made
        made = self.known[key] = emit(key)
        return made

    def __call__(self, value: Scalar) -> Value:
        return self._emit(value) if self.is_changing(value) else self._remembered(value, self._emit)

    def size(self, size: Size) -> Value:
        return self._remembered(size, self._size)

    def lanes_of(self, value: Scalar) -> int:
        if value.op is Opcode.ACROSS:
            return 0
        return max((self.known[v].lanes for v in value.variables if v in self.known), default=0)

    def bind_lanes(self, variable: Var) -> None:
        steps = ir.DenseElementsAttr.get(
            np.arange(fixed(variable.extent), dtype=np.int64), type=self.math.type(int64, fixed(variable.extent))
        )
        self.known[variable] = Value(one("arith.constant", steps.type, value=steps), fixed(variable.extent))

    def linear_in_lanes(self, size: Size) -> tuple[Size, Size, int] | None:
        """The first lane's value, the step and the number of lanes, if `size` is a vector with even steps."""
        varying = [v for v in getattr(size, "variables", ()) if self.known[v].lanes]
        if len(varying) != 1 or not isinstance(varying[0], Var):
            return None
        step = stride_of(size, varying[0])
        return None if step is None else (size - step * varying[0].index, step, fixed(varying[0].extent))

    def _size(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.math.constant(size, int64)
        # Uniform terms go first, so that only the last additions are on vectors.
        terms = [self._remembered(term, self._term) for term in ordered_terms(size)]
        total, *rest = sorted(terms, key=lambda term: term.lanes)
        for term in rest:
            total = self.math.apply(Opcode.ADD, int64, total, term)
        return total

    def _term(self, term: tuple[Sequence[Atom], int]) -> Value:
        monomial, factor = term
        factors = [self._remembered(atom, self._atom) for atom in monomial]
        result, *rest = factors + ([] if factor == 1 and factors else [self.size(factor)])
        for other in rest:
            result = self.math.apply(Opcode.MUL, int64, result, other)
        return result

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Data):
            return self(atom.value)
        if isinstance(atom, Symbol):
            return self.symbol(atom)
        assert isinstance(atom, Applied), "a loop variable is used outside its loop"
        left, right = map(self.size, atom.operands)
        if atom.op is not Opcode.FLOORDIV:
            return self.math.apply(atom.op, int64, left, right)
        divisor = atom.operands[1]
        if isinstance(divisor, int) and divisor & (divisor - 1) == 0:
            return self.math.apply(Opcode.SHR, int64, left, self.size(divisor.bit_length() - 1))
        if not isinstance(divisor, int):
            right = self.math.apply(Opcode.MAX, int64, right, self.size(1))  # an empty axis must not trap
        if interval(atom.operands[0])[0] >= 0:
            quotient = self.math.apply(Opcode.DIV, uint64, left, right)
        else:
            sign = self.math.apply(Opcode.SHR, int64, left, self.size(63))  # floor(a / b) = ~(~a / b) for a negative a
            quotient = self.math.apply(Opcode.DIV, uint64, self.math.apply(Opcode.XOR, int64, left, sign), right)
            quotient = self.math.apply(Opcode.XOR, int64, quotient, sign)
        return quotient if isinstance(divisor, int) else self.after_division(quotient)

    def after_division(self, quotient: Value) -> Value:
        """Takes each quotient of sizes whose divisor is not a constant."""
        return quotient

    def _emit(self, value: Scalar) -> Value:
        op, args = value.op, value.args
        match op:
            case Opcode.CONST:
                return self.math.constant(value.number, value.dtype)
            case Opcode.INDEX:
                return self.size(value.sizes[0])
            case Opcode.LOCAL:
                return self.known[value.identity]
            case Opcode.LOAD:
                return self.load(value)
            case Opcode.CAST if value.dtype.is_float8 or args[0].dtype.is_float8:
                return self(float8.rounded(args[0], value.dtype) if value.dtype.is_float8 else float8.widened(args[0]))
            case Opcode.CAST:
                return self.math.cast(self(args[0]), args[0].dtype, value.dtype)
            case Opcode.BITCAST:
                return self.math.bitcast(self(args[0]), args[0].dtype, value.dtype)
            case Opcode.SELECT:
                return self.math.select(self(args[0]), self(args[1]), self(args[2]), value.dtype)
            case Opcode.GUARD:
                return self._guard(value)
            case Opcode.REDUCE:
                return self._reduce(value)
            case Opcode.ACROSS:
                return self._across(value)
            case Opcode.FOLD:
                return self._fold(value)
            case Opcode.RESULT:
                return self(args[0]).ir[int(value.number)]
            case Opcode.INTRINSIC:
                return value.instruction(self.math, *map(self, args))
            case Opcode.MATH:
                return self.math.call(f"math.{value.detail}", value.dtype, [*map(self, args)])
            case Opcode.DIV | Opcode.REM if value.dtype.is_integer and not (
                args[1].op is Opcode.CONST and args[1].number > 0
            ):
                return self.math.divide(op, value.dtype, *map(self, args))
            case Opcode.MIN | Opcode.MAX if value.dtype.is_float:
                for known, other in (args, args[::-1]):
                    if known.op is Opcode.CONST and known.number == known.number:
                        return self.math.apply(FAST[op], value.dtype, self(known), self(other))
        return self.math.apply(op, args[0].dtype, *map(self, args))

    def hoist(self, values: Iterable[Scalar], only_loops: bool = False) -> None:
        """Computes now the parts of `values` that depend on no loop further in."""
        seen: set[Scalar] = set()
        pending = [(value, only_loops) for value in values]
        while pending:
            value, cautious = pending.pop()
            if value in seen or value in self.known or value.op is Opcode.CONST:
                continue
            seen.add(value)
            if not all(variable in self.known for variable in value.variables):
                # A loop may run no times, and then its loads may be out of range.
                pending += [(child, cautious or bool(value.binds)) for child in certain_children(value)]
            elif not cautious or has_loop(value):
                self(value)

    def branch(
        self, condition: Value, dtype: DType, lanes: int, yes: Callable[[], Value], no: Callable[[], Value]
    ) -> Value:
        choice = make("scf.if", [condition.ir], [self.math.type(dtype, lanes)], 2)
        for region, emit in zip(choice.regions, (yes, no), strict=True):
            with self.scope(region.blocks.append()):
                make("scf.yield", [self.math.widened(emit(), dtype, lanes).ir])
        return Value(choice.results[0], lanes)

    def _guard(self, value: Scalar) -> Value:
        (test, yes, no), dtype = value.args, value.dtype
        condition, lanes = self(test), self.lanes_of(value)
        if not condition.lanes:
            return self.branch(condition, dtype, lanes, lambda: self(yes), lambda: self(no))
        outer = self.mask

        def masked(chosen: Value, choice: Scalar) -> Value:
            if choice.op is Opcode.CONST or choice in self.known:
                return self(choice)
            self.mask = self.math.apply(Opcode.AND, bool_, outer, chosen) if outer else chosen
            wanted = self.math.combine_lanes(Opcode.MAX, self.mask, bool_)
            result = self.branch(wanted, dtype, lanes, lambda: self(choice), lambda: self.math.constant(0, dtype))
            self.mask = outer
            return result

        opposite = self.math.apply(Opcode.XOR, bool_, condition, self.math.constant(1, bool_))
        return self.math.select(condition, masked(condition, yes), masked(opposite, no), dtype)

    def loop(
        self, variable: Var, count: Value, carried: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        assert not count.lanes, "the length of a loop differs between lanes"
        types = [value.ir.type for value in carried]
        loop = make("scf.for", [self.size(0).ir, count.ir, self.size(1).ir, *(v.ir for v in carried)], types, 1)
        block = loop.regions[0].blocks.append(self.math.type(int64), *types)
        with self.scope(block):
            counter, *current = block.arguments
            self.known[variable] = Value(counter)
            following = step(*(Value(new, old.lanes) for new, old in zip(current, carried, strict=True)))
            make("scf.yield", [value.ir for value in following])
        return [Value(new, old.lanes) for new, old in zip(loop.results, carried, strict=True)]

    def _reduce(self, value: Scalar) -> Value:
        (body,), dtype = value.args, value.dtype
        self.hoist([body], only_loops=True)

        def accumulate(level: int, total: Value) -> Value:
            if level < len(value.binds):
                count = self.size(value.sizes[level])
                return self.loop(value.loops[level], count, [total], lambda inner: [accumulate(level + 1, inner)])[0]
            if value.combiner is Opcode.ADD and body.op is Opcode.MUL and dtype.is_float:
                return self.math.apply(Opcode.FMA, dtype, *map(self, body.args), total)
            return self.math.apply(value.combiner, dtype, self(body), total)

        return accumulate(0, self.math.constant(identity(value.combiner, dtype).number, dtype, self.lanes_of(value)))

    def _across(self, value: Scalar) -> Value:
        """A reduction over a lane variable of its own, whose extent is a power of two."""
        outer, self.mask = self.mask, None
        self.hoist(value.args, only_loops=True)
        with self.scope():
            self.bind_lanes(value.loops[0])
            vector = self.math.widened(self(value.args[0]), value.dtype, fixed(value.loops[0].extent))
        self.mask = outer
        return self.math.combine_lanes(value.combiner, vector, value.dtype)

    def _fold(self, value: Scalar) -> Value:
        variable, names = value.loops[0], value.binds[1:]
        initial, following = value.args[: len(names)], value.args[len(names) :]
        lanes = self.lanes_of(value)
        self.hoist(following, only_loops=True)

        def step(*current: Value) -> list[Value]:
            self.known.update(zip(names, current, strict=True))
            return [self.math.widened(self(new), new.dtype, lanes) for new in following]

        start = [self.math.widened(self(first), first.dtype, lanes) for first in initial]
        return Value(self.loop(variable, self.size(value.sizes[0]), start, step), lanes)
