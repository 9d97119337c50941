"""Index arithmetic against Python's integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from torchkiln.lowering.ir.index import (
    Symbol,
    Var,
    flatten,
    interval,
    larger,
    map_atoms,
    never_negative,
    product,
    smaller,
    stride_of,
    unflatten,
)

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
_ANY = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (smaller, min), (larger, max)]
_BY_POSITIVE = [operator.floordiv, operator.mod]


@st.composite
def expressions(draw):
    """An Index, its value worked out in plain integers, and the values of its atoms."""
    size, signed = Symbol(), Symbol(signed=True)
    values = {size: draw(st.integers(1, 12)), signed: draw(st.integers(-30, 30))}
    for extent in (draw(st.integers(1, 12)), 8):
        values[Var(extent)] = draw(st.integers(0, extent - 1))
    values[Var(size.index)] = draw(st.integers(0, values[size] - 1))
    pool = [(atom.index, value) for atom, value in values.items()]
    for _ in range(draw(st.integers(1, 7))):
        a, x = draw(st.sampled_from(pool[::-1]))
        if draw(st.booleans()):
            ours, theirs = draw(st.sampled_from(_ANY))
            b, y = draw(st.sampled_from(pool) | st.integers(-16, 16).map(lambda n: (n, n)))
        else:
            ours = theirs = draw(st.sampled_from(_BY_POSITIVE))
            factor, offset = draw(st.sampled_from([0, 0, 1, 2, 4])), draw(st.sampled_from([0, 1, 2, 3, 4, 8]))
            offset = offset or int(not factor)
            b, y = factor * size.index + offset, factor * values[size] + offset
        pool.append((ours(a, b), theirs(x, y)))
    return *pool[-1], values


@seeded
@given(expressions())
def test_simplifying_keeps_the_value_and_bounds_hold(drawn):
    index, expected, values = drawn
    assert map_atoms(index, values.get) == expected
    low, high = interval(index)
    assert low <= expected <= high
    assert not never_negative(index - expected - 1) and not never_negative(expected - 1 - index)


@seeded
@given(expressions())
def test_a_stride_is_the_change_of_one_step(drawn):
    index, expected, values = drawn
    for axis in (atom for atom in values if isinstance(atom, Var) and values[atom]):
        if (stride := stride_of(index, axis)) is not None:
            before = map_atoms(index, {**values, axis: values[axis] - 1}.get)
            assert expected - before == map_atoms(stride, values.get)


@seeded
@given(st.lists(st.integers(1, 6) | st.none(), min_size=1, max_size=4))
def test_the_divisions_of_a_reshape_cancel(sizes):
    shape = [Symbol().index if size is None else size for size in sizes]
    offset = Var(product(shape)).index if product(shape) != 1 else 0
    assert flatten(unflatten(offset, shape), shape) == offset
    position = [0 if size == 1 else Var(size).index for size in shape]
    assert unflatten(flatten(position, shape), shape) == position
