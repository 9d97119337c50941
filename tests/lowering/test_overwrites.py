"""Writes in place wait for every reader of the old value, and the verifier refuses a plan in which they do not."""

import copy

import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_matches_eager, assert_same
from torchkiln import aot, lowering
from torchkiln.lowering.ir.steps import Dispatch, Verify
from torchkiln.lowering.passes.verifier import verify

# With a flag of the user's, it is IREE that orders the dispatches.
on_both_hosts = pytest.mark.parametrize("flags", [(), ("--iree-opt-level=O1",)], ids=["commands", "tensors"])


class NormDeclaredLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.norm = nn.Linear(3, 6), nn.Linear(6, 1), nn.BatchNorm1d(6)

    def forward(self, x):
        return self.last(self.norm(self.first(x))).square().mean()


def _export_step(model, x):
    return aot.export_training(model, x, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))


@on_both_hosts
def test_an_update_waits_for_the_gradients_that_read_the_old_weights(flags):
    model, x = NormDeclaredLast(), torch.randn(5, 3)
    before = copy.deepcopy(model.state_dict())
    exported = _export_step(model, x)
    exported.session.set_flags(*flags)
    trainer = torchkiln.load(exported.compile())
    trainer.step(x)
    model(x).backward()
    for name, parameter in model.named_parameters():
        # A weight near 1 holds its update only to 1e-7.
        assert_same(trainer.state_dict()[name] - before[name], -0.1 * parameter.grad, atol=5e-7, at=name)


class Shuffles(nn.Module):
    """Every slot is at some time given another's value, an argument or a constant, and is then changed in place."""

    def __init__(self):
        super().__init__()
        for name in "abcdefg":
            self.register_buffer(name, torch.zeros(4, 40))

    def forward(self, x, rows):
        read = (self.a @ x.T).sin() @ self.b
        for number, buffer in enumerate(self.buffers()):
            buffer.index_add_(0, rows, x[: len(rows)] + number)
        results = read, *(buffer * 1 for buffer in self.buffers())
        self.c.copy_(self.a), self.d.copy_(x), self.e.copy_(x), self.f.fill_(2), self.g.fill_(2)
        return results


@on_both_hosts
def test_slots_never_share_memory(flags):
    calls = [(torch.randn(4, 40), torch.randint(0, 4, (3,))) for _ in range(4)]
    assert_matches_eager(Shuffles(), *calls[0], more_args=calls[1:], portable=not flags, atol=1e-4, flags=flags)


class ReadsThenWrites(nn.Module):
    """The new value of `scale` does not follow from the product that reads the old one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(6))

    def forward(self, x):
        result = (x.cumsum(0).sin().cumsum(1) * self.scale).cumsum(0)
        self.scale.sub_(x[0])
        return result


@on_both_hosts
def test_a_write_waits_for_a_reader_that_it_does_not_follow_from(flags):
    calls = [(torch.randn(5, 6),) for _ in range(3)]
    assert_matches_eager(ReadsThenWrites(), *calls[0], more_args=calls[1:], flags=flags)


@pytest.fixture
def plan():
    imported = aot.export(ReadsThenWrites(), torch.randn(5, 6))._imported
    program = lowering.convert(imported.module, imported.tensors, imported.signature)
    return lowering.plan(program, lowering.cpu_of("x86_64", frozenset({"avx2", "fma"})))[0]


def _waiting(plan):
    return next(step for step in plan.block.steps if isinstance(step, Dispatch) and step.waits_for)


def _drop_the_wait(plan):
    _waiting(plan).waits_for = ()


def _read_after_the_write(plan):
    plan.block.results.append(_waiting(plan).overwrites[0])


def _overwrite_an_argument(plan):
    outputs = _waiting(plan).routine.outputs
    outputs[next(iter(outputs))] = plan.block.arguments[0]


def _check_too_late(plan):
    plan.block.steps.append(Verify(plan.block.results[0].stored(0), [("value", "")]))


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (_drop_the_wait, "may still be reading"),
        (_read_after_the_write, "has been overwritten"),
        (_overwrite_an_argument, "not the method's own"),
        (_check_too_late, "after state has changed"),
    ],
)
def test_the_verifier_refuses_a_faulty_plan(plan, damage, says):
    verify(plan)
    damage(plan)
    with pytest.raises(torchkiln.CompileError, match=says):
        verify(plan)


def test_each_slot_is_replaced_on_its_own():
    """Slots that start as zeros share one allocation, and there are more of them than one accessor serves."""

    class Counters(nn.Module):
        def __init__(self):
            super().__init__()
            for number, dtype in enumerate([torch.float32, torch.bfloat16, torch.int8, torch.complex64] * 9):
                self.register_buffer(f"counter{number}", torch.zeros(2, dtype=dtype))

        def forward(self, x):
            for buffer in self.buffers():
                buffer += 1
            return x + 1

    model, x = Counters(), torch.ones(1)
    run = torchkiln.load(aot.export(model, x).compile())
    run(x)
    for number, buffer in enumerate(model.buffers()):
        buffer.fill_(number)
    run.load_state_dict(model.state_dict())
    run(x), model(x)
    assert_same(run.state_dict(), model.state_dict())
