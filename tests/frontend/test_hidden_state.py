"""State outside buffers becomes state, or is refused with its name and line. The user's model stays as it was."""

import collections
import copy
import dataclasses
import functools
import inspect
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_matches_eager, assert_same, compiled
from torchkiln import aot
from torchkiln.errors import ExportError

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Helper:
    total: torch.Tensor


class Holder(nn.Module):
    """Has the given attributes, and a forward that is given as a function."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def calls(count=3, size=3):
    return [(torch.randn(size),) for _ in range(count)]


def line_of(function):
    return f"test_hidden_state.py:{inspect.getsourcelines(function)[1] + 1}"


class Everywhere(nn.Module):
    def __init__(self):
        super().__init__()
        zeros = torch.zeros(3)
        self.plain, self.pair, self.delays = torch.zeros(3), Pair(zeros, zeros), [torch.zeros(3), torch.ones(3)]
        self.table, self.helper, self.in_place = {"a.b": torch.ones(3)}, Helper(torch.zeros(3)), [torch.zeros(3)]
        self.window = collections.deque([torch.zeros(3), torch.zeros(3)], maxlen=2)
        self.child = nn.Module()
        for module in (self, self.child):
            module.register_buffer("first", torch.zeros(3))
            module.register_buffer("second", torch.ones(3))
        self.ramp, self.last, self.calls, self.seen = None, None, 0, []

    def forward(self, x):
        before = self.plain
        self.plain = self.plain + x
        self.pair = Pair(self.pair.right + x, self.pair.left - x)
        self.delays = [x * 2, self.delays[0]]
        self.table["a.b"] = self.table["a.b"] * x
        self.helper = Helper(self.helper.total + x)
        self.in_place[0].add_(1)
        self.window.append(x + 1)
        self.first, self.second = self.second, self.first
        self.child.first = self.child.first + x
        self.child.second.data = self.child.second * 0.5 + x
        # None of these is state: a memo, a record, a counter and a log.
        self.ramp = torch.arange(3.0) if self.ramp is None else self.ramp
        self.last, self.calls = x * 3, self.calls + 1
        self.seen.append(x.sum())
        state = *self.pair, self.delays[1], self.table["a.b"], self.helper.total, self.in_place[0], self.window[0]
        return before, torch.stack([*state, self.first, self.child.first, self.child.second, self.ramp])


def test_tensors_become_state_wherever_they_are_kept():
    model = Everywhere()
    delays, table = model.delays, model.table
    run = assert_matches_eager(model, torch.randn(3), more_args=calls())
    assert model.delays is delays and model.table is table
    assert (model.ramp, model.last, model.calls, model.seen) == (None, None, 0, [])
    assert_same(model(torch.ones(3)), Everywhere()(torch.ones(3)))
    assert set(run.state_dict()) == {"first", "second", "child.first", "child.second"}
    assert {"plain", "table['a.b']", "helper.total", "in_place[0]"} < set(run.state_dict(everything=True))


class Streaming(nn.Module):
    def __init__(self, carried):
        super().__init__()
        self.lstm, self.carried = nn.LSTM(3, 4), carried

    def forward(self, chunk):
        out, self.carried = self.lstm(chunk, self.carried)
        return out


def test_state_that_starts_as_none_or_a_number_starts_as_tensors():
    def both(m, x):
        m.total = m.total + x
        m.scale = m.scale * x
        return m.stream(x[None]), m.total + m.scale

    model = Holder(both, stream=Streaming(None), total=0, scale=torch.ones(())).eval()
    assert_matches_eager(model, torch.zeros(3), more_args=calls())
    assert model.stream.carried is None and model.total == 0


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(3)

    def forward(self, x):
        self.total = self.total + x
        return self.total * 1

    def push(self, x):
        return self(x)


@pytest.mark.parametrize("way", ["method", "function", "strict"])
def test_attribute_state_is_kept_on_every_way_in(way):
    model, x = Accumulator(), torch.ones(3)
    source = {"method": model.push, "function": lambda x: model(x), "strict": model}[way]
    run = compiled(source, x, strict_export=way == "strict")
    assert_same([run(x), run(x)], [x, 2 * x])
    assert type(model.total) is torch.Tensor and not model.total.any()


def test_methods_share_attribute_state(tmp_path):
    model, x = Accumulator(), torch.ones(3)
    model.memory, model.unread = (torch.zeros(3),), torch.zeros(3)
    programs = aot.FxProgramsBuilder(model)
    programs.export_program(lambda m: m.memory[0] + m.total, name="read")
    programs.export_program(Accumulator.push, args=(x,))

    @programs.export_program(args=(x,))
    def remember(m, x):
        m.memory, m.unread = (x * 5,), x * 2

    assert type(model.total) is type(model.memory[0]) is torch.Tensor
    programs.save(tmp_path / "programs.json")
    assert {entry.spec.name for entry in aot.export(programs).signature.state} == {"total", "memory[0]"}
    run = torchkiln.load(aot.export(aot.FxPrograms.load(tmp_path / "programs.json")).compile())
    run.push(x), run.remember(x), run.push(x)
    assert_same(run.read(), x * 7)


def test_what_one_method_assigns_for_another_is_refused():
    programs = aot.FxProgramsBuilder(Holder(None, offset=0))
    programs.export_program(lambda m, x: x + m.offset, args=(torch.ones(2),), name="read")
    with pytest.raises(ExportError, match="assigning to offset"):
        programs.export_program(lambda m: setattr(m, "offset", 1), name="advance")


COUNTS = {"steps": 0}


def smoothing(m, x):
    m.average = x if m.average is None else 0.8 * m.average + 0.2 * x
    return m.average * 1


def counting(m, x):
    m.notes.count += 1
    return x * m.notes.count


def warming_up(m, x):
    m.calls += 1
    return x * 2 if m.calls > 1000 else x


def once(m, x):
    m.calls += 1
    return x * 2 if m.calls == 50 else x


def growing(m, x):
    m.history.append(x)
    return torch.stack(m.history).mean(0)


def filling(m, x):
    m.history.append(x)
    return x * 2 if len(m.history) > 20 else x


def in_numpy(m, x):
    m.phase += 1
    return x * float(m.phase[0])


def in_a_global(m, x):
    COUNTS["steps"] += 1
    return x * COUNTS["steps"]


def drawn_once(m, x):
    m.average = torch.randn(3) if m.average is None else m.average
    return x * m.average


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (smoothing, "average"),
        (counting, "notes.count"),
        (warming_up, "calls"),
        (once, "calls"),
        (growing, "history"),
        (filling, "history"),
        (in_numpy, "phase"),
        (in_a_global, "COUNTS"),
        (drawn_once, "average"),
    ],
)
def test_other_state_is_refused_with_its_name_and_line(function, name):
    notes = types.SimpleNamespace(count=0)
    model = Holder(function, average=None, notes=notes, calls=0, history=[], phase=np.zeros(1))
    with pytest.raises(ExportError, match=rf"assigning to {name}(.|\n)*{line_of(function)}"):
        aot.export(model, torch.zeros(3))
    assert (model.average, notes.count, model.calls, model.history, model.phase) == (None, 0, 0, [], 0)
    assert COUNTS == {"steps": 0}
    aot.export(model, torch.zeros(3), verify=False)


def scaling(m, x):
    scale = random.uniform(1, 2)
    return x * scale


def rare_drop(m, x):
    is_dropped = np.random.random() < 0.001
    return x if is_dropped else x + 1


def own_generator(m, x):
    shift = int(m.rng.integers(2))
    return x + shift


def seeded(m, x):
    return torch.manual_seed(3) and x + torch.randn(3)


def forked(m, x):
    with torch.random.fork_rng():
        return x + torch.randn(3)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (scaling, rf"Python's random(.|\n)*{line_of(scaling)}"),
        (rare_drop, rf"numpy.random(.|\n)*{line_of(rare_drop)}"),
        (own_generator, rf"from rng(.|\n)*{line_of(own_generator)}"),
        (seeded, rf"manual_seed(.|\n)*{line_of(seeded)}"),
        (forked, r"fork_rng(.|\n)*return x \+ torch.randn"),
        (lambda m, x: x + np.random.default_rng().random(), "result 0 differs(.|\n)*verify=False"),
    ],
)
def test_randomness_that_is_not_ours_is_refused(function, cause):
    model = Holder(function, rng=np.random.default_rng(0))
    before = random.getstate(), np.random.get_state()[1].tolist(), model.rng.bit_generator.state, torch.get_rng_state()
    with pytest.raises(ExportError, match=cause):
        aot.export(model, torch.zeros(3))
    assert (random.getstate(), np.random.get_state()[1].tolist(), model.rng.bit_generator.state) == before[:3]
    assert torch.equal(torch.get_rng_state(), before[3])


@functools.cache
def ramp(size):
    return torch.arange(size)


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*training mode")
def test_the_proof_raises_no_false_alarm():
    def harmless(m, x):
        m.calls += 1
        if m.calls % 100 == 0:
            m.log.append("another hundred")
        m.phase += 1.5
        while m.phase > 6:
            m.phase -= 6
        with torch.random.fork_rng():
            torch.manual_seed(1)
        is_kept = random.random() >= 0 and np.random.random() > 0 and not torch.rand([]) < 0
        noisy = nn.functional.dropout(m.normed(x), 0.5) if is_kept else x
        return noisy, torch.empty(5), x / 0 * ramp(3), m.halved(x.bfloat16()), m.compiled(x)

    normed = nn.utils.spectral_norm(nn.Linear(3, 3))
    model = Holder(
        harmless,
        calls=0,
        phase=0.0,
        log=[],
        compiled=torch.compile(nn.Tanh()),
        normed=normed,
        halved=nn.Linear(3, 3).bfloat16(),
    )
    before = copy.deepcopy(model.state_dict())
    aot.export(model, torch.randn(3))
    assert_same(model.state_dict(), before, rtol=0, atol=0)


def test_a_mode_that_the_first_call_names_must_not_change_later_calls():
    def noted(self, x):
        self.mode = self.mode or "sum"
        return x + 1 if self.mode == "sum" else x

    def switching(self, x):
        first, self.mode = self.mode is None, "warm"
        return x + first

    def creeping(self, x):
        self.mode = (self.mode or "") + "x"
        return x + (len(self.mode) > 2)

    assert_matches_eager(Holder(noted, mode=None), torch.randn(3), more_args=calls())
    for function in switching, creeping:
        with pytest.raises(ExportError, match="assigning to mode"):
            aot.export(Holder(function, mode=None), torch.randn(3))


def test_rounding_is_no_reason_to_refuse_an_ill_conditioned_model():
    def cancelling(x, w):
        product = (x.flip(0) @ w.flip(0)) if torch.compiler.is_exporting() else x @ w
        return product - (x.double() @ w.double()).float()

    aot.export(cancelling, torch.randn(300), torch.randn(300, 8))


def test_assignments_to_data():
    def function(m, x):
        h = x * 2
        old, flat = h.data, h.view(-1)
        h.data = h.sin()[:2]
        m.plain.data = m.plain + x
        m.weight.data -= 0.1
        return h + 1, old, flat, m.plain * m.weight

    model = Holder(function, plain=torch.zeros(3), weight=nn.Parameter(torch.ones(3)))
    run = compiled(model, torch.randn(3))
    for (x,) in calls():
        assert_same(run(x), model(x))


def test_branches_on_constants():
    def function(m, x):
        std = torch.as_tensor([0.5, 2.0, 1.0])
        mask = torch.zeros_like(x)
        mask[1:] = 1
        if (std == 0).any() or not m.enabled or not mask.any():
            raise ValueError
        return sum(x / std for _ in range(int(m.turns))) * (2 if m.weight.sum().item() > 0 else 3)

    model = Holder(function, turns=torch.tensor(2), weight=nn.Parameter(torch.ones(2)))
    model.register_buffer("enabled", torch.tensor(True))
    assert_matches_eager(model, torch.randn(3))


def test_a_branch_on_state_or_on_an_argument_is_refused(capfd):
    def initializing(m, x):
        if not m.is_ready:
            m.is_ready.fill_(True)
        return x + 1

    def through_a_view(m, x):
        mask = torch.zeros(3)
        mask[1:] = x[1:]
        return x if mask.any() else -x

    model = Holder(initializing)
    model.register_buffer("is_ready", torch.tensor(False))
    with pytest.raises(ExportError, match=rf"is_ready, which changes(.|\n)*{line_of(initializing)}"):
        aot.export(model, torch.ones(3))
    with pytest.raises(ExportError, match="torch.cond"):
        aot.export(Holder(through_a_view), torch.ones(3))
    assert "graph" not in capfd.readouterr().err.lower()
