"""Threads, memory and signals. What could crash, or depends on a process's limits, runs in a process of its own."""

import os
import random
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln import aot

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

_PRELUDE = """
import os, resource, numpy as np, torchkiln
from pathlib import Path
x = np.ones((300, 64), np.float32)
def load(threads=None): return torchkiln.load("bare.vmfb", weights="w.irpa", threads=threads)
def workers():
    tasks = Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if (task / "comm").read_text().startswith("iree-worker")]
def pages(field): return int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize()
def allow(more): resource.setrlimit(resource.RLIMIT_AS, (pages(0) + more, resource.RLIM_INFINITY))
"""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resources")
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64)).eval().requires_grad_(False)
    shapes = ({0: torch.export.Dim("rows")},)
    exported = aot.export(model, torch.randn(300, 64), dynamic_shapes=shapes, external_weights=True)
    exported.compile(folder / "bare.vmfb")
    exported.save_weights(folder / "w.irpa")
    aot.export(model, torch.randn(300, 64)).compile(folder / "whole.vmfb")
    return folder, model


def _passes(case, script, first="", **environment):
    command = [sys.executable, "-c", first + _PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(
        command, cwd=case[0], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert not done.returncode and not done.stderr, done.stderr


def test_a_module_may_be_freed_as_soon_as_its_call_returns(case):
    script = """
        expected = load(1)(x)
        for keeps_workers in (False, True):
            other = keeps_workers and load(2)
            for _ in range(60):
                assert np.allclose(load(2)(x), expected, atol=1e-4)
                assert np.allclose(torchkiln.load("whole.vmfb", threads=2)(x), expected, atol=1e-4)
    """
    _passes(case, script, PYTHONMALLOC="debug")  # which aborts if an object is freed without the GIL


def test_workers_end_with_their_last_module_and_results_outlive_them(case):
    script = """
        expected, before = load(1)(x), pages(1)
        results = [load(threads)(x) for threads in range(1, 41)]
        assert not workers() and pages(1) - before < 48 << 20
        assert all(np.allclose(result, expected, atol=1e-4) for result in results)
        del results
        first, second = load(3), load(3)
        del first
        assert len(workers()) == 3 and np.allclose(second(x), expected, atol=1e-4)
    """
    _passes(case, script)


def test_workers_stay_on_the_allowed_cpus(case):
    script = """
        allowed = os.sched_getaffinity(0)
        for cpus in ({min(allowed)}, {max(allowed)}, allowed):
            os.sched_setaffinity(0, cpus)
            for threads in (2, 5):
                run = load(threads)
                run(x)
                used = set().union(*map(os.sched_getaffinity, workers()))
                assert used <= cpus and len(used) >= min(2, len(cpus)), (used, cpus)
                del run
    """
    _passes(case, script)


def test_openmp_binding_the_main_thread_does_not_lower_the_default(case):
    first = """if 1:
        import ctypes, importlib.util, pathlib
        from torchkiln.runtime_bridge import cpu
        cores, threads = cpu.allowed_cores(), cpu.default_threads()
        ctypes.CDLL(next(pathlib.Path(importlib.util.find_spec("torch").origin).parent.glob("lib/libgomp*")))
    """.rstrip(" ")
    script = "assert len(os.sched_getaffinity(0)) == 1 and (cpu.allowed_cores(), load().threads) == (cores, threads)"
    _passes(case, script, first, OMP_PROC_BIND="CLOSE")


def test_kept_scratch_does_not_starve_a_call(case):
    script = """
        first, second, large = load(1), load(1), np.ones((65000, 64), np.float32)  # whose scratch takes 128 MiB
        first(large)
        allow(80 << 20)
        for rows in (16000, 32000, 65000, 32000, 65000):
            assert np.allclose(second(large[:rows])[-1], first(x)[0], atol=1e-4)
        for rows in (200_000, 20_000_000):  # too many for the scratch, and even for a copy of the argument
            try:
                first(np.broadcast_to(x[0], (rows, 64)))
            except torchkiln.ExecutionError as error:
                assert "out of memory" in str(error) and first(x).shape == x.shape
            else:
                raise AssertionError("the limit had no effect")
    """
    _passes(case, script)


def test_workers_that_cannot_start_are_reported(case):
    script = """
        expected = load(1)(x)
        allow(140 << 20)
        try:
            load(200)
        except torchkiln.ExecutionError as error:
            assert "cannot start 200 worker threads" in str(error)
        else:
            raise AssertionError("the limit had no effect")
        assert not workers() and np.allclose(load(2)(x), expected, atol=1e-4)
    """
    _passes(case, script)


@pytest.mark.parametrize("threads", [1, 2])
def test_calls_of_a_stateless_module_do_not_take_turns(case, threads):
    folder, model = case
    run = torchkiln.load(folder / "bare.vmfb", weights=folder / "w.irpa", threads=threads)
    batches = [torch.randn(rows, 64) for rows in (2, 2, 2, 300, 40, 500) * 20]
    with ThreadPoolExecutor(6) as pool, run._session.lock:
        results = list(pool.map(run, [batch.numpy() for batch in batches], timeout=120))
    assert_same(list(map(torch.from_numpy, results)), list(map(model, batches)))


class Counters(nn.Module):
    def __init__(self):
        super().__init__()
        for number in range(6):
            self.register_buffer(f"count{number}", torch.ones(()))

    def forward(self, x):
        return sum(count.add_(x) for count in self.buffers())


def test_an_interrupt_leaves_all_of_a_state_dict_or_none():
    run = torchkiln.load(aot.export(Counters(), torch.ones(())).compile(), threads=1)
    names, interrupted = list(run.state_dict()), 0
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for turn in range(300):
            values = [dict.fromkeys(names, np.float32(2 * turn + half)) for half in (0, 1)]
            try:
                signal.setitimer(signal.ITIMER_REAL, random.Random(turn).uniform(1e-4, 1e-3))
                for value in values * 5000:
                    run.load_state_dict(value)
            except KeyboardInterrupt:
                interrupted += 1
            assert len({float(value) for value in run.state_dict().values()}) == 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert interrupted > 200


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(1 << 14, 1024))
        self.register_buffer("small", torch.zeros(300))

    def forward(self, at, row):
        self.small += 1
        self.rows[at] = row
        return self.rows[at - 1].sum() + self.small.sum()


def test_state_that_starts_as_zeros_is_neither_stored_nor_resident(case):
    artifact = aot.export(Cache(), torch.tensor([1]), torch.ones(1, 1024)).compile(case[0] / "cache.vmfb")
    assert len(artifact) < 100_000
    script = """
        import pickle
        row, before = np.ones((1, 1024), np.float32), pages(1)
        for _ in range(3):  # each would be given the memory that the one before has written
            run = torchkiln.load("cache.vmfb")
            assert [run(np.int64([at]), row) for at in (6, 7, 8)] == [300, 1624, 1924]
            assert pages(1) - before < 16 << 20 or "MALLOC_PERTURB_" in os.environ
        assert run.state_dict()["rows"].sum() == 3072
        run.save_checkpoint("cache.safetensors")
        resumed = torchkiln.load("cache.vmfb")
        resumed.load_checkpoint("cache.safetensors")
        assert [each(np.int64([9]), row) for each in (resumed, pickle.loads(pickle.dumps(run)))] == [2224] * 2
        os.remove("cache.safetensors")
    """
    _passes(case, script)
    _passes(case, script, MALLOC_PERTURB_="1")  # with which any memory but calloc's holds other bytes than zeros


def test_a_trainer_holds_its_first_weights_once(case):
    model = nn.Sequential(nn.Linear(4096, 2048), nn.AdaptiveAvgPool1d(1), nn.Flatten(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    exported = aot.export_training(model, torch.ones(1, 4096), optimizer=optimizer, evaluate=False)
    exported.compile(case[0] / "trainer.vmfb")
    script = """
        before = pages(1)
        run = torchkiln.load("trainer.vmfb")
        assert 32 << 20 <= pages(1) - before < 56 << 20
        assert run.step(np.ones((1, 4096), np.float32)) > run.step(np.ones((1, 4096), np.float32))
    """
    _passes(case, script)
