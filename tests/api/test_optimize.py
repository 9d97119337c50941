"""`torchkiln.optimize` on plain modules: what it compiles, when, and what it must never reuse."""

import copy
import importlib
import inspect
import pickle
import sys
import textwrap
import threading

import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_same
from torchkiln.api.optimize import source
from torchkiln.api.optimize.survey import Survey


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


def test_one_program_takes_any_batch_and_size_and_follows_changes(compiles, disk_cache):
    model = Pictures().eval()
    fast = torchkiln.optimize(model, threads=1)
    assert type(fast) is Pictures and inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert "forward" not in vars(model) and not compiles()
    for shape in [(1, 3, 8, 12), (5, 3, 20, 7), (1, 3, 9, 9)]:
        x = torch.randn(shape)
        assert_same(fast(x), model(x))
    assert compiles() == 1
    for rows in (3, 4, 5, 6):
        assert_same(fast(x, rows=rows), model(x, rows=rows))
    assert compiles() == 2  # for the first value, and then for all

    for other in (torchkiln.optimize(model), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert_same(other(x), model(x))
    assert compiles() == 0

    for change in (lambda m: m.conv.weight.data.mul_(2), lambda m: setattr(m, "gain", 3.0)):
        before = model(x)
        change(fast)
        assert_same(model(x), before)
        change(model)
        assert_same(fast(x), model(x))
    assert compiles() == 2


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
    model = Counting().eval()
    fast = torchkiln.optimize(model)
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


def test_state_in_attributes_can_be_reset_or_is_refused(disk_cache):
    model, x = Streaming((torch.zeros(1), torch.zeros(1))).eval(), torch.ones(1)
    fast = torchkiln.optimize(model)
    for _ in range(2):
        assert_same([fast(x), fast(x), fast.carried], [model(x), model(x), model.carried])
        model.carried, fast.carried = ((torch.zeros(1), torch.zeros(1)) for _ in range(2))
    with pytest.raises(torchkiln.ExportError, match="carried"):
        torchkiln.optimize(Streaming((torch.zeros(1),) * 2).eval())(x)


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


def test_a_hook_that_collects_tensors_is_warned_of(compiles):
    model, seen = nn.Sequential(nn.ReLU()).eval(), []
    model[0].register_forward_hook(lambda _module, _args, result: seen.append(result))
    fast, x = torchkiln.optimize(model), torch.randn(2)
    with pytest.warns(UserWarning, match="stores tensors outside the model"):
        fast(x)
    expected = model(x)
    assert_same(fast(x), expected)
    assert compiles() == 1  # although eager has added to the list


@torch.library.custom_op("optimize_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


scaled.register_fake(torch.empty_like)


def test_the_cache_key_follows_decompositions():
    before = source._extensions()
    torchkiln.aot.register_decomposition(scaled)(lambda x: x * 2)
    assert source._extensions() != before


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_what_cannot_be_compiled_is_refused():
    with pytest.raises(torchkiln.ExportError, match=r"if x.sum\(\) > 0"):
        torchkiln.optimize(Branching().eval())(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("bert", {}, "takes an nn.Module, not a str"),
        (nn.Linear(2, 2, device="meta"), {}, "weight is on meta"),
        (nn.ReLU(), {"quantize": "int3"}, "'weight_int4', not 'int3'"),
        (nn.ReLU(), {"quantize": "static"}, "calibration"),
        (nn.ReLU(), {"threads": 0}, "threads must be"),
        (nn.ReLU(), {"dynamic": True}, "no keyword 'dynamic'"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(torchkiln.ArgumentError, match=message):
        torchkiln.optimize(model, **options)


def test_quantize():
    model, x = nn.Sequential(nn.Linear(32, 8)).eval(), torch.randn(3, 32)
    result = torchkiln.optimize(model, quantize="weight_int8")(x)
    assert_same(result, torchkiln.quantize(model, mode="weight_int8")(x))
    assert not torch.allclose(result, model(x), rtol=0, atol=1e-5)


SOURCES = {
    "edited_helpers": """
        LIMIT = 6
        def clip(x): return x.clamp(max=LIMIT)
    """,
    "edited_late": "OFFSET = 4",
    "edited_model": """
        import os, torch, edited_helpers
        import torch.nn.functional as F
        SETTINGS = {"scale": 2}
        unrelated = 1
        def scaled(factor):
            return lambda x: x * factor
        class Base(torch.nn.Module):
            power = 2
            def shift(self, x, by=1): return x + by
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.linear, self.after = torch.nn.Linear(2, 2), scaled(3)
                self.register_buffer("hidden", torch.ones(2), persistent=False)
            @torch.no_grad()
            def forward(self, x):
                from edited_late import OFFSET
                x = edited_helpers.clip(F.relu(self.linear(x))) * SETTINGS["scale"] + OFFSET
                return self.after(self.shift(x)) ** self.power * float(os.getenv("EDITED_GAIN", 1))
    """,
}


@pytest.fixture
def digest_after(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")

    def digest(old="", new=""):
        for name, text in SOURCES.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text).replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        torch.manual_seed(0)
        survey = Survey(importlib.import_module("edited_model").Model())
        assert survey.obstacle is None
        return survey.digest

    return digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT = 6", "LIMIT = 5"),
        ("max=", "min="),
        ("OFFSET = 4", "OFFSET = 5"),
        ('"scale": 2', '"scale": 2.5'),
        ("scaled(3)", "scaled(4)"),
        ("power = 2", "power = 3"),
        ("by=1", "by=2"),
        ("F.relu", "F.gelu"),
        ("torch.ones", "torch.zeros"),
    ],
)
def test_the_cache_key_follows_the_users_code(digest_after, old, new):
    assert digest_after() == digest_after("unrelated = 1", "unrelated = 2") != digest_after(old, new)


def test_the_cache_key_follows_the_environment_and_patches_to_libraries(digest_after, monkeypatch):
    digests = [digest_after()]
    monkeypatch.setenv("EDITED_GAIN", "2")
    digests.append(digest_after())
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    digests.append(digest_after())
    monkeypatch.setattr(nn.functional, "linear", lambda x, weight, bias: x)
    digests.append(digest_after())
    assert len(set(digests)) == len(digests)
