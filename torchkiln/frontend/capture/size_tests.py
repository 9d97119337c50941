"""Follows the model's own tests of sizes, which PyTorch answers as if no size were ever 0 or 1, or not at all."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torchkiln.frontend import torch_internals, torch_patches
from torchkiln.frontend.capture import vision
from torchkiln.frontend.capture.paddings import is_never_negative
from torchkiln.frontend.capture.raising_branches import FAILED, outcome_without_error
from torchkiln.frontend.proof.checks import Proof
from torchkiln.frontend.torch_internals import depends_on_data, pytree
from torchkiln.frontend.tracing.graph import Location
from torchkiln.frontend.tracing.locations import is_own_file, is_users_file, users_location
from torchkiln.frontend.tracing.methods import traced_inputs
from torchkiln.frontend.tracing.symbols import assume, assumptions

_SMALL = (1, 0)


class SizeTests:
    def __init__(self) -> None:
        # By symbol and size: whether the user's own code has a test that goes the other way there.
        self.doubts: dict[tuple[Any, int], bool] = {}
        self.taken_as_not_empty: list[Location] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch_patches.deciding_size_tests(self._decide), torch_patches.observing_comparisons(self._compared):
            yield

    def _decide(self, condition: torch.SymBool, decide: Callable[[torch.SymBool], bool], caller: Any) -> bool:
        if vision.is_shortcut(condition, caller):
            return False
        caller = caller.f_back if caller.f_code.co_name == "__bool__" else caller
        file = caller.f_code.co_filename
        is_on_data = any(map(depends_on_data, condition.node.expr.free_symbols))
        if is_on_data and is_users_file(file) and (outcome := outcome_without_error(caller)) is not None:
            torch._check(condition if outcome else torch.sym_not(condition), lambda: FAILED)
            return outcome
        if is_users_file(file) and (outcome := self._unless_empty(condition, decide)) is not None:
            return outcome
        outcome = decide(condition)
        if is_own_file(file):  # torch.export answers `if size == 1` with False, and keeps no guard.
            assume(condition, outcome)
        return outcome

    def _unless_empty(self, condition: torch.SymBool, decide: Callable[[torch.SymBool], bool]) -> bool | None:
        """Takes a size that depends on data as not 0, if that settles the test. Each call then checks it."""
        expression, shape_env = condition.node.expr, condition.node.shape_env
        sizes = [each for each in expression.free_symbols if depends_on_data(each)]
        if not sizes or not all(each.is_integer and shape_env.var_to_range[each].lower >= 0 for each in sizes):
            return None
        outcome = expression.xreplace({each: sympy.Dummy(integer=True, positive=True) for each in sizes})
        if outcome not in (sympy.true, sympy.false):
            return None
        with contextlib.suppress(GuardOnDataDependentSymNode), torch_patches.quiet_failures():
            return decide(condition)
        self.taken_as_not_empty.append(location := users_location())
        for size in sizes:
            assumptions(shape_env).not_empty.setdefault(size, location)
            torch._check(shape_env.create_symintnode(size, hint=None) >= 1)
        return bool(outcome)

    def _compared(self, compare: Callable[..., Any], operands: tuple[Any, ...], caller: Any) -> None:
        if is_users_file(file := caller.f_code.co_filename):
            self._note(operands, is_own_file(file), lambda usual, small: compare(*usual) != compare(*small))

    def extreme(self, func: Any, a: Any, b: Any) -> Any:
        """`max(rows, 1)` is traced as `rows`."""
        for size, other in ((a, b), (b, a)):
            if func is torch.sym_max and type(other) is int and other <= 0 and is_never_negative(size):
                return size
        result = func(a, b)
        choose = operator.gt if func is torch.sym_max else operator.lt

        def differs(_: Any, small: Any) -> bool:
            return small[2] != (small[0] if choose(*small[:2]) else small[1])

        self._note((a, b, result), is_own_file(users_location().file), differs)
        return result

    def _note(self, operands: tuple[Any, ...], is_own: bool, differs: Callable[[Any, Any], Any]) -> None:
        if not all(isinstance(x, torch.SymInt | int | float) for x in operands):
            return
        sizes = [x for x in operands if isinstance(x, torch.SymInt)]
        expressions = [x.node.expr if isinstance(x, torch.SymInt) else sympy.sympify(x) for x in operands]
        symbols = set().union(*(each.free_symbols for each in expressions))
        if not sizes or any(map(depends_on_data, symbols)):
            return
        # A library's test against 0 is taken as a shortcut.
        hints = {each: sympy.Integer(torch_internals.example_size(sizes[0].node.shape_env, each)) for each in symbols}
        for symbol, size in ((symbol, size) for symbol in symbols for size in (_SMALL if is_own else (1,))):
            with contextlib.suppress(ZeroDivisionError, AssertionError, TypeError):
                usual, small = (
                    [each.xreplace(hints | values) for each in expressions]
                    for values in ({}, {symbol: sympy.Integer(size)})
                )
                if differs(usual, small):
                    self.doubts[symbol, size] = is_own or self.doubts.get((symbol, size), False)

    def doubt_all(self, program: torch.export.ExportedProgram) -> None:
        """For a trace whose tests could not be followed."""
        sizes = [size for x in traced_inputs(program) for size in getattr(x, "shape", [x])]
        symbols = {each for size in sizes if isinstance(size, torch.SymInt) for each in size.node.expr.free_symbols}
        self.doubts |= {(symbol, size): False for symbol in symbols for size in _SMALL}

    def exclude_small_sizes(self, program: torch.export.ExportedProgram, proof: Proof | None) -> None:
        """Most such tests are shortcuts, and the graph is right at that size too. Only running both can tell."""
        fake_mode = torch_internals.fake_mode_of(program)
        if not self.doubts or fake_mode is None:
            return
        shape_env, doubts = fake_mode.shape_env, dict[tuple[Any, int], bool]()
        for (first, size), is_own in self.doubts.items():
            for symbol in shape_env.replace(first).free_symbols:
                doubts[symbol, size] = is_own or doubts.get((symbol, size), False)
        known = assumptions(shape_env)
        for (symbol, size), is_own in doubts.items():
            least = program.range_constraints.get(symbol, shape_env.var_to_range[symbol]).lower
            is_guarded = any(guard.xreplace({symbol: sympy.Integer(size)}) is sympy.false for guard in known.further)
            if is_guarded or (least > size and least != 2) or known.least.get(symbol, 0) > size:
                continue
            differs = proof.results_differ(_cut(proof, symbol, size)) if proof else None
            if is_own if differs is None else differs:
                known.least[symbol] = size + 1


def _cut(proof: Proof, symbol: Any, size: int) -> Any:
    """The examples at that size."""

    def value(traced: torch.SymInt) -> int:
        expression, shape_env = traced.node.expr.xreplace({symbol: sympy.Integer(size)}), traced.node.shape_env
        return max(
            0, int(expression.subs({s: torch_internals.example_size(shape_env, s) for s in expression.free_symbols}))
        )

    def cut(example: Any, traced: Any) -> Any:
        if isinstance(traced, torch.SymInt):
            return value(traced)
        if not isinstance(traced, torch.Tensor):
            return example
        window = tuple(slice(value(each) if isinstance(each, torch.SymInt) else None) for each in traced.shape)
        return example.detach()[window].clone().requires_grad_(example.requires_grad)

    given, nesting = pytree.tree_flatten(proof.method.examples)
    return nesting.unflatten(list(map(cut, given, traced_inputs(proof.method.program))))
