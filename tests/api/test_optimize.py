"""`torchkiln.optimize` on plain modules: what it compiles, when, and what it must never reuse."""

import copy
import gc
import inspect
import math
import pickle
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from conformance.eager_products import with_eager_products
from tests.support import assert_same
from torchkiln.frontend.isolation import isolated


@pytest.fixture
def compiles(capsys):
    """How many programs have been compiled since it was last asked."""
    return lambda: capsys.readouterr().err.count("torchkiln: compiling")


@pytest.fixture
def disk_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHKILN_CACHE_MB", "64")
    monkeypatch.setenv("TORCHKILN_CACHE_DIR", str(tmp_path / "cache"))


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gain = nn.Conv2d(3, 4, 3), 2.0

    def forward(self, x, *, rows=2):
        return {"features": self.conv(x)[:, :, :rows].mean((2, 3)) * self.gain}


def assert_alike(fast, model, *args, **kwargs):
    """Equal results, and no product in eager once it has compiled."""
    assert_same(fast(*args, **kwargs), model(*args, **kwargs))
    assert not with_eager_products(lambda: fast(*args, **kwargs))[1]


def test_one_program_takes_any_batch_and_size(compiles, disk_cache):
    model = Pictures().eval()
    fast = torchkiln.optimize(model, threads=1)
    assert type(fast) is Pictures and inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert "forward" not in vars(model) and not compiles()
    fast(torch.randn(1, 3, 8, 12))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(1, 3, 8, 12), (5, 3, 20, 7), (1, 3, 9, 9)]:
            assert_alike(fast, model, x := torch.randn(shape))
        with pytest.raises(RuntimeError, match="fail_on_recompile.*kwargs"):
            fast(x, rows=3)
    assert compiles() == 1 and not fast(x)["features"].requires_grad
    assert with_eager_products(lambda: model(x))[1]
    for other in (torchkiln.optimize(fast), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert_alike(other, model, x)
    assert compiles() == 0
    other.conv.bias.data.add_(1)
    assert_same(other(x)["features"], fast(x)["features"] + 2)
    for rows in (3, 4, 5, 6):
        assert_same(fast(x, rows=rows), model(x, rows=rows))
    assert compiles() == 2  # for the first value, and then for all


def test_every_change_to_a_weight_is_seen_without_a_compile(compiles):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).eval(), torch.randn(2, 4)
    fast, other = torchkiln.optimize(model), torchkiln.optimize(model)
    for change in (
        lambda: None,
        lambda: model[0].weight.data[3, 1].add_(1),
        lambda: fast[0].weight.detach().numpy().__setitem__((2, 2), 5),
        lambda: model[1].running_mean.add_(1),
        lambda: setattr(fast[0].weight, "data", torch.randn(8, 4)),
        lambda: setattr(fast[0], "bias", nn.Parameter(torch.randn(8))),
        lambda: fast.load_state_dict({name: value + 1 for name, value in model.state_dict().items()}),
    ):
        change()
        for each in (fast, other, fast, other):
            assert_same(each(x), model(x))
    assert compiles() == 2


def test_other_views_of_the_same_memory():
    model, x, flat = nn.Linear(4, 4, bias=False).eval(), torch.randn(2, 4), torch.randn(32)
    fast = torchkiln.optimize(model)
    for view in (flat[:16].view(4, 4), flat[16:].view(4, 4), flat[16:].view(4, 4).t()):
        model.weight.data = view
        assert_same(fast(x), model(x))


def test_a_weight_that_is_replaced_before_each_call_becomes_an_argument(capsys):
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    fast = torchkiln.optimize(model)
    for _ in range(6):
        model.weight.data = torch.randn(4, 4)
        assert_same(fast(x), model(x))
    assert "a weight changes before every call" in capsys.readouterr().err


def test_weights_that_numpy_holds_or_that_change_at_each_call(capsys):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)).eval(), torch.randn(2, 4)
    held, fast = model[0].weight.detach().numpy(), torchkiln.optimize(model)
    for _ in range(6):
        held[0, 0] += 1
        model[1].bias.data += 1
        assert_same(fast(x), model(x))
    told = capsys.readouterr().err
    assert told.count("compiling") == 2 and "shares its memory with NumPy" in told


def test_weights_in_a_mapped_file_are_watched(tmp_path, capsys):
    model, x = nn.Linear(4, 8).eval(), torch.randn(2, 4)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    fast = torchkiln.optimize(model)
    for _ in range(2):
        assert_same(fast(x), model(x))
        model.weight.data[1, 1] += 1
    assert "(first call)" in capsys.readouterr().err


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def test_changes_to_settings_and_structure_reach_both(capsys):
    model, x = nn.Sequential(Pictures(), nn.Identity()).eval(), torch.randn(2, 3, 6, 6)
    fast = torchkiln.optimize(model)
    first = fast[0].forward
    for change in (
        lambda: None,
        lambda: setattr(fast[0], "gain", 3.0),
        lambda: nn.utils.parametrize.register_parametrization(fast[0].conv, "weight", Doubled()),
        lambda: (fast.append(nn.Identity()), fast.__delitem__(1)),
    ):
        change()
        assert_alike(fast, model, x)
    assert model[0].gain == 3.0 and len(model) == 2 and type(model[0].conv) is type(fast[0].conv) is not nn.Conv2d
    assert "gain == 2.0" in capsys.readouterr().err
    before = fast(x)["features"]
    model[0].gain = 6.0
    assert_same(fast(x)["features"], before * 2)
    assert fast[0].gain == 6.0 and "compiling" not in capsys.readouterr().err
    fast[0].forward = lambda x: -first(x)["features"]
    assert_same(fast(x), before * -2)
    del fast[0].forward
    assert_same(fast(x)["features"], before * 2)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.lock = threading.Lock()

    def forward(self, x, notes=None):
        self.total += x.sum(0)
        if notes is not None:
            notes["twice"] = 2 * self.total
        return self.total + 1


def test_programs_share_state_and_change_the_callers_containers():
    model, fast = Counting().eval(), torchkiln.optimize(Counting().eval())
    for notes in (None, {}, None, {}):
        x, ours = torch.randn(4, 3), copy.copy(notes)
        assert_same(fast(x, ours), model(x, notes))
        assert_same((ours, fast.total), (notes, model.total))
    fast.total.zero_()
    assert_same(fast(x, None), x.sum(0) + 1)


class Streaming(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.carried = start

    def forward(self, x):
        previous = (x * 0, x * 0) if self.carried is None else self.carried
        self.carried = previous[0] + x, previous[1] - x
        return self.carried[0] * self.carried[1]


def test_state_in_attributes():
    model, x = Streaming(None).eval(), torch.ones(2)
    fast = torchkiln.optimize(Streaming(None).eval())
    for _ in range(2):
        assert_same([fast(x), fast(x), fast(x), fast.carried], [model(x), model(x), model(x), model.carried])
        model.carried = fast.carried = None


class Parity(nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] == 1 else x * 2 if x.shape[0] % 2 else -x


def test_sizes_that_take_another_branch_get_another_program(compiles, disk_cache):
    for expected in (3, 0):
        fast = torchkiln.optimize(Parity().eval())
        for rows in (1, 2, 3, 4, 5, 1):
            x = torch.randn(rows, 2)
            assert_same(fast(x), Parity()(x))
        assert compiles() == expected


class Windows(nn.Linear):
    def forward(self, x):
        batch, height, width = x.shape
        x = nn.functional.pad(x, (0, -width % 2, 0, -height % 2))
        rows, columns = x.shape[1] // 2, x.shape[2] // 2
        windows = x.view(batch, rows, 2, columns, 2).transpose(2, 3).reshape(batch * rows * columns, 4)
        return super().forward(windows)


def test_a_picture_that_is_padded_to_windows_is_freed_only_once_it_changes(compiles):
    model = Windows(4, 3).eval()
    fast = torchkiln.optimize(model)
    for shape, expected in [((2, 5, 7), 1), ((3, 5, 7), 0), ((2, 9, 11), 1), ((4, 13, 15), 0)]:
        assert_alike(fast, model, torch.randn(shape))
        assert compiles() == expected, shape


def test_a_picture_that_is_rounded_up_to_patches_gets_a_program_for_each_size(compiles):
    class Patches(nn.Linear):
        def forward(self, x):
            rows, columns = (math.ceil(size / 2) for size in x.shape[2:])
            x = nn.functional.interpolate(x, (2 * rows, 2 * columns)).reshape(-1, rows, 2, columns, 2)
            return super().forward(x.transpose(2, 3).reshape(-1, rows * columns, 4))

    fast = torchkiln.optimize(model := Patches(4, 3).eval())
    for shape, expected in [((2, 3, 5, 7), 1), ((4, 3, 5, 7), 0), ((2, 3, 9, 12), 1), ((3, 3, 9, 12), 0)]:
        assert_alike(fast, model, torch.randn(shape))
        assert compiles() == expected, shape


def test_a_check_on_a_tensor_stays_within_the_graph(capsys):
    class Checked(nn.Linear):
        def forward(self, x):
            torch._check_tensor_all(x > 0)
            return super().forward(x)

    model = Checked(4, 3).eval()
    fast = torchkiln.optimize(model)
    assert_alike(fast, model, x := torch.rand(2, 4) + 1)
    assert "stays in Python" not in capsys.readouterr().err
    x[1, 2] = -1
    with pytest.raises(RuntimeError, match="Expected cond to be True.*test_optimize.py"):
        fast(x)


def test_pooling_by_attention_leaves_a_first_batch_of_one_open(compiles):
    class Pooling(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x.new_ones(x.shape[0], 1, 8), x, x)[0]

    model = Pooling(8, 2, batch_first=True).eval()
    fast = torchkiln.optimize(model)
    for shape in [(1, 5, 8), (3, 7, 8), (1, 4, 8)]:
        assert_alike(fast, model, torch.randn(shape))
    assert compiles() == 1


def test_an_empty_batch_gets_a_trace_of_its_own():
    model = Pictures().eval()
    fast = torchkiln.optimize(model)
    for x in (torch.randn(rows, 3, 5, 5) for rows in (2, 0)):
        assert_same(fast(x), model(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(fast(x := torch.randn(40, 3, 5, 5)), model(x))
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            fast(torch.randn(2, 3, 0, 5))


class Squeezing(nn.Module):
    def forward(self, x):
        squeezed = (x * 2).squeeze()
        return squeezed + squeezed.dim()


@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
def test_a_batch_of_one_that_is_squeezed_away(batches):
    fast = torchkiln.optimize(Squeezing().eval())
    for x in (torch.randn(rows, 4) for rows in batches):
        assert_same(fast(x), Squeezing()(x))


class Numbers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 4), 0

    def forward(self, x, temperature):
        self.calls += 1
        return (self.layer(x) / temperature).softmax(-1) * random.random()


def test_a_float_argument_that_changes_compiles_nothing(compiles):
    model, x = Numbers().eval(), torch.randn(2, 4)
    fast, model = torchkiln.optimize(model), copy.deepcopy(model)
    for temperature in (0.5, 0.7, 1.3, 2.0):
        results = []
        for each in (fast, model):
            random.seed(temperature)
            results.append(each(x, temperature))
        assert_same(*results)
    assert compiles() == 1 and fast.calls == 4


def test_hooks_run_on_every_call_and_may_come_and_go():
    model, seen, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()).eval(), [], torch.randn(3, 2)
    fast = torchkiln.optimize(model)
    fast(x)
    handle = model[0].register_forward_hook(lambda _module, _args, result: seen.append(result))
    fast(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        fast(-x)
    handle.remove()
    fast(x)
    assert_same(seen, [model[0](x), model[0](-x)])


class Smoothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x):
        self.history.append(x * 2)
        return self.history[0] + len(self.history)


def test_a_list_that_is_read_after_an_append():
    model, fast = Smoothing().eval(), torchkiln.optimize(Smoothing().eval())
    for x in torch.randn(2, 3):
        assert_same((fast(x), fast.history), (model(x), model.history))


class Halting(nn.Module):
    """Dynamo gives up a frame whose loop ends on data."""

    def __init__(self):
        super().__init__()
        self.mix, self.filters = nn.Parameter(torch.randn(4, 4) / 2), nn.Parameter(torch.randn(2, 2, 1))

    def forward(self, x):
        for _ in range(5):
            x = nn.functional.conv1d((x @ self.mix).tanh(), self.filters)
            if x.abs().max() < 0.5:
                break
        return x

    def similarity(self, x):
        return torch.einsum("bij,bkj->bik", self(x), x)


def test_products_in_python_are_compiled_and_the_line_is_named(capsys):
    model, x = Halting().eval(), torch.randn(3, 2, 4)
    fast = torchkiln.optimize(model)
    assert_alike(fast, model, x)
    assert_alike(fast.similarity, model.similarity, x)
    assert "stays in Python" in (told := capsys.readouterr().err) and "if x.abs().max() < 0.5" in told
    with pytest.raises(torchkiln.ExportError, match=r"if x.abs\(\).max\(\) < 0.5"):
        torchkiln.optimize(model, fullgraph=True)(x)


class Labelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x, label):
        return x @ self.weight, label.upper()


def test_past_the_limit_of_traces_no_product_runs_in_eager(capsys, monkeypatch):
    monkeypatch.setattr("torchkiln.api.optimize.frames._MOST_TRACES_OF_AN_ENTRY", 2)
    monkeypatch.setattr("torchkiln.api.optimize.frames._MOST_TRACES_OF_A_FRAME", 2)
    model, x = Labelled().eval(), torch.randn(3, 4)
    fast = torchkiln.optimize(model)
    for label in "abcdef":
        assert_alike(fast, model, x, label)
    assert "traced 2 times" in capsys.readouterr().err


@torch.library.custom_op("optimize_tests::sorted_in_numpy", mutates_args=())
def sorted_in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sort(x.numpy()))


sorted_in_numpy.register_fake(torch.empty_like)


class WithCustomOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.second(sorted_in_numpy(self.first(x).relu()))


def test_an_op_that_cannot_be_lowered_stays_in_python(capsys):
    model, x = WithCustomOp().eval(), torch.randn(3, 4)
    assert_alike(torchkiln.optimize(model), model, x)
    assert "stays in Python (optimize_tests.sorted_in_numpy" in capsys.readouterr().err
    with pytest.raises(torchkiln.UnsupportedError, match="sorted_in_numpy"):
        torchkiln.optimize(model, fullgraph=True)(x)


class Checking(nn.Sequential):
    def forward(self, x):
        if x.dim() != 2:
            raise ValueError("two axes, please")
        return super().forward(x)


def test_wrong_arguments_raise_eagers_error_and_do_no_harm(capsys):
    model = Checking(nn.Linear(4, 4), nn.Linear(4, 2)).eval()
    fast = torchkiln.optimize(model)
    with pytest.raises(ValueError, match="two axes"):
        fast(torch.ones(4))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.ones(2, 5))
    with pytest.raises(RuntimeError, match="same dtype"):
        fast(torch.ones(2, 4).double())
    assert_alike(fast, model, torch.randn(2, 4))
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_in_training_mode_it_trains():
    model, x = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3)), torch.randn(5, 4)
    fast = torchkiln.optimize(model)
    fast(x).square().sum().backward()
    fast.zero_grad()
    reference = copy.deepcopy(model)
    for each in (fast, reference):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            each(x).sin().sum().backward()
            optimizer.step()
    assert_same(fast.state_dict(), reference.state_dict())
    assert not with_eager_products(lambda: fast(x).sum().backward())[1]


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(3, 2)

    def forward(self, positions):
        positions = positions.detach().requires_grad_()
        return torch.autograd.grad(self.energy(positions).square().sum(), positions)


def test_a_model_in_eval_mode_may_take_gradients_itself():
    model, x = Forces().eval(), torch.randn(4, 3)
    fast = torchkiln.optimize(model)
    assert_same(fast(x), model(x))
    assert not with_eager_products(lambda: fast(x))[1]


class Views(nn.Module):
    def forward(self, x):
        y = x.t() * 2
        return y, y.t()[1:], x[0]


def test_results_keep_eagers_layouts_and_aliases():
    ours, theirs = (each(x := torch.ones(3, 4)) for each in (torchkiln.optimize(Views().eval()), Views()))
    for results in (ours, theirs):
        results[0].add_(1)
    assert_same(ours, theirs)
    assert [each.stride() for each in ours] == [each.stride() for each in theirs] and ours[2]._base is not None


def test_a_call_does_not_wait_for_another_models_compile():
    model, x = nn.Sequential(nn.Linear(4, 2)).eval(), torch.randn(3, 4)
    ready, expected = torchkiln.optimize(model), model(x)
    ready(x)
    thread = threading.Thread(target=torchkiln.optimize(Pictures().eval()), args=(torch.randn(2, 3, 6, 6),))
    draws = []
    thread.start()
    while thread.is_alive():
        assert_same(ready(x), expected)
        draws += random.random(), torch.rand((), dtype=torch.float64).item()
        thread.join(0.005)
    assert len(set(draws)) == len(draws)
    results = []
    with isolated():  # as a compile holds it
        (thread := threading.Thread(target=lambda: results.append(ready(x)))).start()
        thread.join(60)
    assert_same(results, [expected])


def test_a_model_that_is_dropped_frees_its_weights():
    fast = torchkiln.optimize(Halting().eval())
    fast(torch.randn(3, 2, 4))
    weight = weakref.ref(fast.mix)
    del fast
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("bert", {}, "takes an nn.Module, not a str"),
        (nn.Linear(2, 2, device="meta"), {}, "weight is on meta"),
        (nn.ReLU(), {"quantize": "int3"}, "'weight_16bit', not 'int3'"),
        (nn.ReLU(), {"quantize": "static"}, "calibration"),
        (nn.ReLU(), {"threads": 0}, "threads must be"),
        (nn.ReLU(), {"dynamic": True}, "no keyword 'dynamic'"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(torchkiln.ArgumentError, match=message):
        torchkiln.optimize(model, **options)


@pytest.mark.parametrize("mode", ["weight_int8", "dynamic"])
def test_quantize_follows_the_float_weights(mode):
    model, x = nn.Sequential(nn.Linear(32, 8)).eval(), torch.randn(3, 32)
    fast = torchkiln.optimize(model, quantize=mode)
    assert type(fast[0]) is nn.Linear and fast[0].weight is model[0].weight
    for _ in range(2):
        assert_same(result := fast(x), torchkiln.quantize(model, mode=mode)(x))
        assert not torch.allclose(result, model(x), rtol=0, atol=1e-5)
        assert not with_eager_products(lambda: fast(x))[1]
        fast[0].weight.data[3] *= 2
