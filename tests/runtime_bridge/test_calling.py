"""Calling a loaded module: what goes in, what comes out, and what is refused."""

import collections
import copy
import dataclasses
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import torchkiln
from tests.support import assert_same, compiled
from torchkiln import aot
from torchkiln.runtime_bridge import cpu
from torchkiln.runtime_bridge.tensors import aligned_empty

Pair = collections.namedtuple("Pair", "low high")


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 64)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids):
        self.calls += 1
        return self.table(ids)


@pytest.fixture(scope="module")
def scale():
    """x * 2 + y, on 3 to 40000 rows. A call with many runs on the worker threads, and one with few does not."""
    rows = Dim("rows", min=3, max=40000)
    examples = torch.randn(5, 16), torch.randn(5, 16)
    exported = aot.export(lambda x, y: x * 2 + y, *examples, dynamic_shapes=({0: rows}, {0: rows}))
    return torchkiln.load(exported.compile(), threads=2)


@pytest.fixture(scope="module")
def lookup():
    model = Lookup().eval()
    exported = aot.export(copy.deepcopy(model), torch.tensor([1, 2]), dynamic_shapes=({0: Dim("n")},))
    return model, exported.compile()


def test_results_are_of_the_arguments_kind(scale):
    x, y = torch.randn(5, 16), torch.randn(5, 16)
    assert_same(scale(x, y), x * 2 + y)
    assert_same(scale(y=y, x=x.numpy()), x * 2 + y)
    result = scale(x.numpy(), y.numpy())
    assert type(result) is np.ndarray and result.flags.writeable
    np.testing.assert_array_equal(result, x * 2 + y)


def _read_only(x):
    array = aligned_empty(tuple(x.shape), np.dtype("float32"))
    array[...] = x.numpy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.t().contiguous().t(),
        lambda x: torch.cat([torch.zeros(1), x.flatten()])[1:].view_as(x),
        lambda x: x.clone().requires_grad_(),
        lambda x: torch._neg_view(-x),
        lambda x: nn.Parameter(x),
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.numpy()[::-1].copy()[::-1],
        lambda x: x.numpy().astype(">f4"),
        lambda x: np.frombuffer(b"?" + x.numpy().tobytes(), np.float32, offset=1).reshape(x.shape),
        _read_only,
    ],
)
def test_any_memory_layout_is_read_rightly(scale, disguise):
    x, y = torch.randn(5, 16), torch.randn(5, 16)
    assert_same(scale(disguise(x), y), x * 2 + y)


@pytest.mark.parametrize(("rows", "threads"), [(3, 1), (30000, 2)])
def test_only_large_calls_go_to_the_workers(scale, rows, threads):
    x = torch.randn(rows, 16)
    assert_same(scale(x, x), x * 3)
    assert scale._caller("main").prepare([x, x])[1][0].threads == threads


def test_dense_aligned_arguments_are_not_copied(scale):
    x, y = torch.randn(5, 16), _read_only(torch.randn(5, 16))
    dense = scale._caller("main").prepare([x, y])[0]
    assert dense[0][0] is x and dense[1][0] is y


def test_repeated_small_calls_keep_their_checks_and_their_results(scale):
    x = np.random.default_rng(0).standard_normal((4, 5, 16), np.float32)
    results = [scale(each, each[::-1]) for each in x] + [scale(each.astype(">f4"), each[::-1]) for each in x]
    np.testing.assert_array_equal(results, [*(x * 2 + x[:, ::-1])] * 2)
    for wrong in (x[0].astype(np.float64), x[0, :1], x[0].view(np.int32)):
        with pytest.raises(torchkiln.ArgumentError, match="y: expected"):
            scale(x[0], wrong)


def test_python_numbers_stand_for_tensors_without_axes():
    def model(x, step, factor, flag):
        return torch.where(flag, x * factor, x + step)

    x, others = torch.randn(3), (torch.tensor(3, dtype=torch.int8), torch.tensor(0.5), torch.tensor(True))
    run = compiled(model, x, *others)
    assert_same(run(x, 7, 2, True), x * 2)
    np.testing.assert_array_equal(run(x.numpy(), -7, factor=0.1, flag=False), x - 7)
    refused = {"step: .*float": (1.5, 1, True), "128 does not fit": (128, 1, True), "flag: ": (1, 1, 2)}
    for message, numbers in (refused | {r"1e\+300 does not fit": (1, 1e300, True)}).items():
        with pytest.raises(torchkiln.ArgumentError, match=message):
            run(x, *numbers)
    with pytest.raises(torchkiln.ArgumentError, match=r"x: expected float32\[3\], got a value of type float"):
        run(1.0, *others)


def test_sizes_that_would_overflow_are_refused():
    def outer(x):
        return torch.ones(x.shape[0] * x.shape[0])

    run = compiled(outer, torch.ones(3, 0), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_same(run(torch.ones(4, 0)), torch.ones(16))
    with pytest.raises(torchkiln.ArgumentError, match=r"x.shape\[0\] = 4294967296.*limit of 2\*\*62 bytes"):
        run(torch.ones(2**32, 0))


_GOOD = torch.zeros(3, 16)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((_GOOD,), {}, r"main\(x, y\) is missing 'y'"),
        ((_GOOD,) * 3, {}, "takes 2 positional arguments but got 3"),
        ((_GOOD,) * 2, {"z": 1}, "unknown argument 'z'"),
        ((_GOOD,) * 2, {"x": _GOOD}, "got 'x' twice"),
        ((_GOOD, _GOOD.double()), {}, r"y: expected float32\[rows, 16\], got float64\[3, 16\]"),
        ((_GOOD, np.zeros((3, 16), np.int32)), {}, r"y: expected .* got int32\[3, 16\]"),
        ((_GOOD[0], _GOOD), {}, r"x: expected float32\[rows, 16\], got float32\[16\]"),
        ((_GOOD, _GOOD[:, :15]), {}, r"y: expected .* got float32\[3, 15\]"),
        ((_GOOD, _GOOD[:2]), {}, r"y: .* where rows = 3 \(dimension 0 of x\)"),
        ((torch.zeros(40001, 16),) * 2, {}, "dimension 0 must be between 3 and 40000"),
        ((_GOOD, None), {}, "y: expected .* got None"),
        ((_GOOD, _GOOD.tolist()), {}, "y: expected .* got a value of type list"),
        ((_GOOD, _GOOD.to_sparse()), {}, "y: expected a dense tensor on the CPU"),
        ((_GOOD, _GOOD.to("meta")), {}, "y: expected a dense tensor on the CPU"),
    ],
)
def test_a_bad_call_names_the_argument(scale, args, kwargs, message):
    with pytest.raises(torchkiln.ArgumentError, match=message):
        scale(*args, **kwargs)


def test_derived_sizes_are_checked():
    half = Dim("half", min=3, max=9)
    run = compiled(lambda x: x.reshape(-1, 2).sum(1), torch.randn(10), dynamic_shapes=({0: 2 * half},))
    assert_same(run(torch.ones(8)), torch.full((4,), 2.0))
    with pytest.raises(torchkiln.ArgumentError, match=r"must have the form .*2 \* "):
        run(torch.ones(7))
    with pytest.raises(torchkiln.ArgumentError, match="between 6 and 18"):
        run(torch.ones(20))


def test_a_size_may_be_a_product_of_later_ones():
    shapes = ({0: Dim.AUTO}, {0: Dim.AUTO, 1: Dim.AUTO})
    run = compiled(lambda flat, grid: flat + grid.flatten(), torch.ones(12), torch.ones(3, 4), dynamic_shapes=shapes)
    assert_same(run(torch.ones(10), torch.ones(2, 5)), torch.full((10,), 2.0))
    with pytest.raises(torchkiln.ArgumentError, match=r"grid.shape\[1\] = 5"):
        run(torch.ones(11), torch.ones(2, 5))


def test_structure_and_dtypes_survive():
    @dataclasses.dataclass
    class Answer:
        doubled: torch.Tensor
        nothing: None

        def __post_init__(self):
            self.doubled = self.doubled * 2

    def model(batch, *, factor):
        values, (byte, half) = batch["values"], batch["more"]
        return {"answer": Answer(values * factor, None), "pair": Pair(byte, ~(byte > 130)), "rest": [half + 1, 7]}

    batch = {"values": torch.randn(3).double(), "more": (torch.tensor([1, 200]).byte(), torch.ones(2).bfloat16())}
    run = compiled(model, batch, kwargs={"factor": 3})
    result = run(batch, factor=3)
    assert_same(result, model(batch, factor=3))
    assert type(result["pair"]) is Pair
    arrays = {"more": [np.uint8([1, 200]), np.ones(2, ml_dtypes.bfloat16)], "values": np.zeros(3)}
    result = run(arrays, factor=3)
    assert [x.dtype.name for x in (*result["pair"], result["rest"][0])] == ["uint8", "bool", "bfloat16"]
    with pytest.raises(torchkiln.ArgumentError, match="factor: was fixed to 3 at export, got 3.0"):
        run(batch, factor=3.0)
    with pytest.raises(torchkiln.ArgumentError, match=r"batch\['more'\]: expected a tuple of 2 items, got 1"):
        run({**batch, "more": batch["more"][:1]}, factor=3)
    with pytest.raises(torchkiln.ArgumentError, match="batch: expected the keys"):
        run({**batch, "extra": 1}, factor=3)


def test_results_share_memory_with_nothing():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("fixed", torch.randn(200, 200))
            self.register_buffer("total", torch.zeros(200, 200))

        def forward(self, x):
            self.total += x
            y = x + 1
            return x.clone(), self.fixed.clone(), self.total.clone(), y, y.clone(), y[:150].clone()

    model, x = Model().eval(), torch.randn(200, 200)
    run = compiled(copy.deepcopy(model), x)
    kept, expected = run(x), model(x)
    for _ in range(2):
        for actual, wanted in zip(run(x), model(x), strict=True):
            assert_same(actual, wanted)
            actual.fill_(float("nan"))
    del run
    assert_same(kept, expected)


def test_changed_arguments_reach_the_caller():
    run = compiled(lambda x, y: x.add_(y).sum(), torch.ones(2, 3), torch.ones(2, 3))
    whole, array = torch.zeros(3, 4), np.zeros((2, 3), np.float32)
    run(whole.t()[::2], torch.ones(2, 3))
    assert_same(whole, torch.tensor([1.0, 0, 1, 0]).expand(3, 4))
    assert run(array, array + 2) == 12 and (array == 2).all()
    with pytest.raises(torchkiln.ArgumentError, match="shares memory with y"):
        run(array, array)
    for unwritable in (_read_only(torch.ones(2, 3)), torch.ones(3).expand(2, 3)):
        with pytest.raises(torchkiln.ArgumentError, match="cannot be written to"):
            run(unwritable, array)


def test_a_failed_check_leaves_the_module_usable(lookup):
    model, artifact = lookup
    run = torchkiln.load(artifact, threads=2)
    with pytest.raises(IndexError) as raised:
        run(torch.tensor([3, 10]))
    assert isinstance(raised.value, torchkiln.IndexOutOfRangeError)
    assert_same(run(torch.tensor([9, 0, 4])), model.table.weight[[9, 0, 4]])
    assert_same(run(torch.tensor([], dtype=torch.int64)), torch.empty(0, 64))
    assert_same(run.state_dict(), {"calls": torch.tensor(2)})


def test_a_whole_state_dict_loads_unless_it_changes_a_compiled_in_weight(lookup):
    model, artifact = lookup
    run = torchkiln.load(artifact)
    run.load_state_dict(model.state_dict() | {"calls": torch.tensor(7)})
    with pytest.raises(torchkiln.ArgumentError, match="compiled in with other values.*'table.weight'"):
        run.load_state_dict({"table.weight": model.table.weight + 1, "calls": torch.tensor(0)}, strict=False)
    assert run.state_dict()["calls"] == 7


def test_calls_from_several_threads(lookup):
    model, artifact = lookup
    run = torchkiln.load(artifact, threads=2)
    batches = [torch.randint(10, (length,)) for length in range(2, 602, 6)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, batches))
    assert_same(results, [model.table.weight[ids] for ids in batches])
    assert run.state_dict()["calls"] == len(batches)


def test_a_pickle_carries_state_and_shares_none(lookup):
    run = torchkiln.load(lookup[1])
    run(torch.tensor([1, 2]))
    twin = pickle.loads(pickle.dumps(run))
    assert_same(twin(torch.tensor([3, 4])), lookup[0].table.weight[3:5])
    assert (run.state_dict()["calls"], twin.state_dict()["calls"]) == (1, 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_a_module_works_or_says_why_not(scale, lookup):
    stateful, x = torchkiln.load(lookup[1], threads=2), np.ones((30000, 16), np.float32)
    scale(x, x)

    def child():
        assert (scale(x, x) == 3).all()
        with pytest.raises(torchkiln.ExecutionError, match="before the process forked"):
            stateful(np.array([1, 2]))
        assert torchkiln.load(lookup[1], threads=2)(np.array([1, 2])).shape == (2, 64)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert (scale(x, x) == 3).all()


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 1000])
def test_bad_thread_counts_are_refused(lookup, threads):
    with pytest.raises(torchkiln.ArgumentError, match="threads must be"):
        torchkiln.load(lookup[1], threads=threads)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/seen/from/host", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_container_quotas_are_read(tmp_path, membership, files, expected):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu.quota(tmp_path, tmp_path / "membership") == expected


def test_default_threads_follow_affinity_and_quota(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {9000, 9001, 9002}, raising=False)
    for quota, expected in [(float("inf"), 3), (2.5, 2), (0.5, 1)]:
        monkeypatch.setattr(cpu, "quota", lambda quota=quota: quota)
        assert cpu.default_threads() == expected
