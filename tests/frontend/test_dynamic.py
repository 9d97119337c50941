"""Dynamic sizes, sizes that depend on data, and control flow."""

import math
import warnings

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.export import Dim

import torchkiln
from tests.support import assert_matches_eager, assert_same, compiled
from torchkiln import aot
from torchkiln.errors import ArgumentError, ExecutionError, ExportError


def test_ranges_and_relations_are_checked_on_each_call():
    rows = Dim("rows", min=2, max=9)
    run = assert_matches_eager(
        lambda a, b, c: (a + b[1:], c.view(-1, 2).sum(1) * a, a.shape[0] * 3, a.shape[0] / 2, a.shape[0] > 3),
        *(torch.randn(size) for size in (4, 5, 8)),
        dynamic_shapes=({0: rows}, {0: rows + 1}, {0: 2 * rows}),
        more_args=[tuple(torch.randn(size) for size in (n, n + 1, 2 * n)) for n in (2, 9)],
    )
    for sizes in [(1, 2, 2), (10, 11, 20), (4, 4, 8), (4, 5, 9)]:
        with pytest.raises(ArgumentError, match="rows"):
            run(*map(torch.randn, sizes))


def test_sizes_of_one_and_zero():
    assert_matches_eager(
        torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.LayerNorm(5), torch.nn.Flatten()),
        torch.randn(1, 3, 3),
        dynamic_shapes=({0: Dim("batch"), 1: Dim.DYNAMIC},),
        more_args=[(torch.randn(*sizes, 3),) for sizes in [(4, 1), (0, 3), (3, 0)]],
    )


@pytest.mark.parametrize(
    ("model", "refused"),
    [
        (lambda x: x + 1 if x.shape[0] == 1 else x, 1),
        (lambda x: x.squeeze(), 1),
        (lambda x: x[1] + x, 1),
        (lambda x: x[:2] * 2, 1),
        (lambda x: x[1:] * 2, 0),
        (lambda x: x.amax(), 0),
        (lambda x: x + 1 if x.shape[0] % 2 else x, 5),
    ],
)
def test_a_size_that_would_take_another_path_is_refused(model, refused):
    run = assert_matches_eager(model, torch.randn(4), dynamic_shapes=({0: Dim.DYNAMIC},), more_args=[(torch.randn(6),)])
    with pytest.raises(ArgumentError):
        run(torch.randn(refused))


def test_a_saved_program_keeps_its_guards(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 2 else x * 2

    program = torch.export.export(Model(), (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    run = torchkiln.load(aot.export(torch.export.load(tmp_path / "model.pt2")).compile())
    assert_same(run(torch.ones(6)), torch.ones(6) * 2)
    with pytest.raises(ArgumentError):
        run(torch.ones(5))


def test_a_dimension_that_cannot_vary_is_reported():
    with pytest.raises(ExportError, match="width"):
        aot.export(torch.nn.Linear(3, 2), torch.ones(2, 3), dynamic_shapes=({1: Dim("width")},))


def test_an_integer_argument_that_varies():
    def model(x, count):
        return (x[:count] if count < 6 else x) * count, count + 1

    x = torch.randn(8)
    run = assert_matches_eager(model, x, 3, dynamic_shapes=(None, Dim.DYNAMIC), more_args=[(x, 5), (x, 2)])
    with pytest.raises(ExecutionError, match="integer argument"):
        run(x, 7)


def test_values_read_from_data():
    def model(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        positive = x.masked_select(x > 0)
        return x[:n] * 2, torch.ones(n, 2), n, x.max().item(), (count > 2).item(), positive.shape[0]

    x = torch.randn(6)
    run = assert_matches_eager(model, x, torch.tensor(3), more_args=[(-x.abs(), torch.tensor(0)), (x, torch.tensor(6))])
    with pytest.raises(ExecutionError):
        run(x, torch.tensor(7))


def test_splitting_at_positions_from_data():
    x = torch.randn(5, 2)
    assert_matches_eager(
        lambda x, at: x.tensor_split(at), x, torch.tensor([1, 3]), more_args=[(x, torch.tensor([0, 9]))]
    )


def test_what_the_model_asserts_about_a_count_is_checked():
    def model(x, y):
        a, b, c = x[x > 0], y[y > 0], x[x < 0]
        torch._check(a.shape[0] == b.shape[0])
        torch._check(c.shape[0] == 1)
        return a + b, c.view(())

    x, y = torch.tensor([1.0, -2, 3, 0]), torch.tensor([0.0, 5, 6, -1])
    run = assert_matches_eager(model, x, y)
    for bad in [(x, y.abs()), (x - 0.5, y)]:
        with pytest.raises(ExecutionError):
            run(*bad)


def test_cond():
    weight = torch.randn(3, 3)

    def model(x):
        by_data = torch.cond(x.sum() > 0, lambda t: (t @ weight, t.sum()), lambda t: (t.cos(), t.mean()), (x,))
        by_size = torch.cond(x.shape[0] > 3, lambda t: t * t.shape[0], lambda t: -t, (x,))
        resized = torch.cond(x[0, 0] > 0, lambda t: t[:1].clone(), lambda t: torch.cat([t, t]), (x,))
        selected = torch.cond(x[0, 0] > 0, lambda t: t[t > 0.5], lambda t: t[t < -0.2], (x,))
        return by_data, by_size, resized + 1, selected

    assert_matches_eager(
        model,
        torch.rand(4, 3),
        dynamic_shapes=({0: Dim("rows", min=2)},),
        more_args=[(-torch.rand(2, 3),), (-torch.rand(5, 3),)],
        portable=True,
    )


def test_while_loop_with_an_integer_and_a_nested_branch():
    def model(x, limit):
        def body(turn, t):
            return turn + 1, torch.cond(t.sum() > 4, lambda u: u * 0.5, lambda u: u + 1, (t,))

        return torch.while_loop(lambda turn, t: turn < limit, body, (0, x))

    assert_matches_eager(model, torch.rand(3), torch.tensor(5), more_args=[(torch.rand(3), torch.tensor(1))])


def test_scan_and_map_over_a_dynamic_length():
    def model(rows, weight):
        def step(state, row):
            state = torch.tanh(state @ weight + row)
            return state, state * 2

        mapped = map_rows(lambda row, w: (row @ w, row.sum()), rows, weight)
        running = associative_scan(torch.maximum, rows[:2], 0, combine_mode="generic")
        return scan(step, torch.zeros(3), rows), scan(step, torch.ones(3), rows, reverse=True), mapped, running

    weight = torch.randn(3, 3)
    assert_matches_eager(
        model,
        torch.randn(5, 3),
        weight,
        dynamic_shapes=({0: Dim("steps", min=3)}, None),
        more_args=[(torch.randn(9, 3), weight)],
    )


def test_a_result_does_not_alias_its_argument():
    run = compiled(lambda x: (x, x.view(-1), x.add_(1)), torch.zeros(4, 4))
    x = torch.zeros(4, 4)
    first = run(x)
    run(x)
    assert_same((first, x), ((torch.ones(4, 4), torch.ones(16), torch.ones(4, 4)), torch.full((4, 4), 2.0)))


def test_a_saved_program_takes_sizes_of_one(tmp_path):
    model = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    shapes = ({0: Dim("batch"), 1: Dim("length", max=50)},)
    torch.export.save(torch.export.export(model, (torch.randn(2, 5, 8),), dynamic_shapes=shapes), tmp_path / "m.pt2")
    run = torchkiln.load(aot.export(torch.export.load(tmp_path / "m.pt2")).compile())
    for x in (torch.randn(1, 7, 8), torch.randn(3, 1, 8), torch.randn(1, 1, 8)):
        assert_same(run(x), model(x))


@pytest.mark.parametrize(
    ("model", "least", "options"),
    [
        (lambda x: x.new_ones(2) if x.shape[0] == 0 else x.sum(0), 1, {}),
        (lambda x: x.sum(0) if x.numel() else x.new_ones(2), 1, {"verify": False}),
        (lambda x: x.sum(0) / max(x.shape[0], 1), 1, {}),
        (lambda x: x + 1 if x.shape[0] == 1 else x * 2, 2, {"strict_export": True}),
        (lambda x: x.sum(0) if x.shape[0] > 0 else x.new_zeros(2), 0, {}),  # only a shortcut
    ],
)
def test_a_branch_for_a_size_of_zero_or_one_narrows_the_range_if_it_matters(model, least, options, recwarn):
    exported = aot.export(model, torch.randn(3, 2), dynamic_shapes=({0: Dim("rows")},), **options)
    assert exported.signature.methods[0].ranges == {"rows": (least, None)}
    assert any(f"only if rows >= {least}" in str(each.message) for each in recwarn) == bool(least)


def test_guards_are_stated_once_and_in_the_users_terms():
    def model(image):
        height, width = image.shape
        is_usual = height != width and height > width and height % 2 == 0 and height % 4 == 0 and width // 4 != 0
        return image + 1 if is_usual and height * width >= 0 else image

    with pytest.warns(UserWarning, match="holds only if") as caught:
        run = compiled(model, torch.ones(8, 5), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert len(run.main.signature.guards) == 2 and caught[0].filename.endswith("support.py")
    assert "image.shape[0] % 4 == 0" in str(caught[0].message)
    with pytest.raises(ArgumentError, match=r"image.shape\[0\] > image.shape\[1\], but image.shape\[\d\] = "):
        run(torch.ones(4, 5))


def test_a_test_for_an_empty_selection_takes_the_other_branch_and_is_checked():
    def model(x):
        kept = x[x > 0]
        if kept.numel() == 0 or not kept.shape[0] or len(kept) < 1:
            return x.new_zeros(())
        return kept.max() + len(kept)

    with pytest.warns(UserWarning, match="not empty"):
        run = assert_matches_eager(model, torch.tensor([1.0, -2, 3]), more_args=[(torch.tensor([-1.0, 5, -3]),)])
    with pytest.raises(ExecutionError, match=r"is empty.*test_dynamic.py:\d+"):
        run(-torch.ones(3))


@pytest.mark.filterwarnings("ignore:the export holds only")
def test_padding_that_is_computed_from_the_size():
    def same(x, taps, rounded_up):
        total = max((rounded_up(x.shape[-1]) - 1) * 2 + taps - x.shape[-1], 0)
        return torch.nn.functional.avg_pool1d(torch.nn.functional.pad(x, (total // 2, total - total // 2)), taps, 2)

    def model(x):
        deep = x
        for rounded_up in [lambda size: math.ceil(size / 2), lambda size: (size + 1) // 2] * 2:
            deep = same(deep, 3, rounded_up)
        return deep, same(x, 1, lambda size: math.ceil(size / 2))  # which needs its maximum

    more = [(torch.randn(2, size),) for size in (64, 97, 130)]
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    run = assert_matches_eager(model, torch.randn(2, 200), dynamic_shapes=shapes, more_args=more)
    assert ["max" in output.shape[1] for output in run.main.signature.outputs] == [False, True]


def test_a_slice_of_a_table_bounds_the_length_in_plain_terms():
    table, shapes = torch.randn(12), ({0: torch.export.Dim.DYNAMIC},)
    with warnings.catch_warnings(action="ignore"):
        run = assert_matches_eager(lambda x: x + table[: x.shape[0]], torch.randn(5), dynamic_shapes=shapes)
    with pytest.raises(torchkiln.ArgumentError, match="12") as refusal:
        run(torch.randn(13))
    assert "min(" not in str(refusal.value)


def test_a_collection_of_shapes_takes_a_size_of_one_and_a_view():
    x, shapes = torch.randn(3, 4)[:1], torch.export.ShapesCollection()
    shapes[x] = {0: Dim.DYNAMIC}
    exported = aot.export(lambda *given: given[0] * given[1], x, torch.ones(4), dynamic_shapes=shapes)
    run = torchkiln.load(exported.compile())
    for rows in (1, 5):
        x, scale = torch.randn(rows, 4), torch.randn(4)
        assert_same(run(x, scale), x * scale)
