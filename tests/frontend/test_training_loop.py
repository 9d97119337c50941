"""The loop around the step: accumulation, evaluation, schedulers and checkpoints."""

import copy
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import iree.runtime
import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

import torchkiln
from conformance.updates import assert_same_update
from tests.frontend.test_optimizers import Quadratic, grouped, targets
from tests.frontend.test_training import batches, eager_step, perceptron, trainer_for
from tests.support import assert_same
from torchkiln import aot
from torchkiln.errors import ArgumentError, IndexOutOfRangeError

SAMPLES = Path(__file__).parents[1] / "samples"
pytestmark = pytest.mark.filterwarnings("ignore:.*optimizer.step")


def _optimizer(model):
    return SGD([each for each in model.parameters() if each.requires_grad], lr=0.1, momentum=0.9)


@pytest.fixture(scope="module")
def _exported():
    torch.manual_seed(0)
    model = perceptron(nn.BatchNorm1d(8))
    model.net[0].requires_grad_(False)
    options = {"optimizer": _optimizer(model), "max_grad_norm": 0.2, "keep_results": True}
    return model, aot.export_training(model, *batches(6, 5)[0], **options).compile()


@pytest.fixture
def pair(_exported):
    return copy.deepcopy(_exported[0]), torchkiln.load(_exported[1])


def test_accumulation_is_a_step_on_the_mean_and_survives_a_refused_batch(pair):
    model, trainer = pair
    optimizer = _optimizer(model)
    with pytest.raises(ArgumentError, match="call accumulate first"):
        trainer.update()
    for ends_with_a_step in (False, True):
        before, data = trainer.state_dict(), batches(6, 5)
        optimizer.zero_grad()
        for batch in data:
            with pytest.raises(IndexOutOfRangeError):
                trainer.accumulate(batch[0], batch[1] + 3)
            expected = model(*batch)
            (expected[0] / len(data)).backward()
            call = trainer.step if ends_with_a_step and batch is data[-1] else trainer.accumulate
            assert_same(call(*batch), expected[0])
            assert_same(trainer.results, expected)
        if not ends_with_a_step:
            trainer.update()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.2) > 0.2
        optimizer.step()
        assert_same_update(before, trainer.state_dict(), model.state_dict())


def test_summed_accumulations_give_the_mean_of_all_batches(pair):
    """As after a reduction among three workers, which have had two batches, one and none."""
    alone, data = pair[1], batches(6, 5)
    workers = [torchkiln.load(alone.artifact) for _ in range(3)]
    for worker, batch in zip([workers[0], workers[0], workers[1]], data, strict=True):
        worker.accumulate(*batch), alone.accumulate(*batch)
    total = sum(worker.accumulated for worker in workers)
    alone.update()
    for worker in workers:
        worker.accumulated[...] = total
        worker.update()
        assert_same(worker.state_dict()["net.3.weight"], alone.state_dict()["net.3.weight"], rtol=0, atol=1e-7)


def test_evaluation_uses_the_current_weights_and_changes_nothing(pair):
    (model, trainer), data = pair, batches(6, 5)
    assert all(module.training for module in model.modules())
    trainer.step(*data[0])
    before = trainer.state_dict(everything=True)
    model.load_state_dict(trainer.state_dict())
    assert_same(trainer.evaluate(*data[1]), model.eval()(*data[1]))
    assert_same(trainer.state_dict(everything=True), before, rtol=0, atol=0)


def test_a_step_is_profiled_with_its_update(pair):
    step, batch = pair[1].step, batches(6, 5)[0]
    assert step.signature.name == "step" and len(step.call_flat(batch)) == len(step.signature.outputs)
    profile = step.profile(*batch)
    assert profile.method == "step" and {"net.3", "net.3.weight"} <= {each.module_path for each in profile.kernels}


def test_checkpoints_and_pickles_keep_an_accumulation_and_may_leave_frozen_weights_out(pair, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    (_, trainer), data, path = pair, batches(6, 5), tmp_path / "checkpoint.safetensors"
    trainer.step(*data[0])
    trainer.accumulate(*data[1])
    trainer.save_checkpoint(path, frozen=False)
    assert "net.0.weight" not in safetensors.load_file(path)
    resumed, unpickled = torchkiln.load(trainer.artifact), pickle.loads(pickle.dumps(trainer))
    resumed.load_checkpoint(path)
    for each in (trainer, resumed, unpickled):
        each.step(*data[2])
        assert_same(each.state_dict(everything=True), trainer.state_dict(everything=True), rtol=0, atol=0)
    resumed.load_state_dict({"net.0.bias": torch.zeros(8)}, strict=False)
    with pytest.raises(ArgumentError, match="leaves out frozen weights"):
        resumed.load_checkpoint(path)


class Merging(nn.Module):
    """As some LoRA layers do, it changes its weight when it leaves training mode."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -0.3 if mode else 0.3
        return super().train(mode)

    def forward(self, x):
        return nn.functional.dropout(self.weight * x, training=self.training).sum()


def test_each_batch_gets_fresh_dropout_and_a_model_that_cannot_be_evaluated_still_trains():
    model, x = Merging(), torch.ones(64)
    weight = model.weight.detach().clone()
    trainer = trainer_for(model, [x], SGD(model.parameters(), lr=1.0))
    assert model.training and torch.equal(model.weight, weight)
    with pytest.raises(ArgumentError, match=r"eval\(\) changes weight"):
        trainer.evaluate(x)
    assert trainer.accumulate(x) != trainer.accumulate(x)
    trainer.update()
    assert set((weight - trainer.state_dict()["weight"]).round().tolist()) == {0, 1, 2}


def _two_groups(model):
    return AdamW(grouped(model, [{}, {"lr": 0.02}]), lr=0.1)


@pytest.fixture(scope="module")
def scheduled():
    model = Quadratic((3,), (3,))
    return model, aot.export_training(model, *targets()[0], optimizer=_two_groups(model), evaluate=False).compile()


@pytest.mark.parametrize("loop", ["the trainer steps it", "the loop steps it", "the loop also calls follow"])
@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], 6, base_momentum=0.3),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.3, 2, base_momentum=0.0),
        lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(optimizer, 0.5)]),
    ],
)
def test_schedulers_are_followed(scheduled, make, loop):
    model, trainer = copy.deepcopy(scheduled[0]), torchkiln.load(scheduled[1])
    ours, theirs = make(_two_groups(model)), make(_two_groups(model))
    trainer.follow(ours)
    for number, batch in enumerate(targets(5)):
        before = trainer.state_dict()
        (trainer.accumulate if number % 2 else trainer.step)(*batch)
        if number % 2:
            trainer.update()
        if loop != "the trainer steps it":
            ours.step()
        if loop == "the loop also calls follow":
            trainer.follow(ours)
        eager_step(model, theirs.optimizer, batch)
        theirs.step()
        assert_same_update(before, trainer.state_dict(), model.state_dict())
    assert trainer.learning_rates == theirs.get_last_lr() == ours.get_last_lr()


def test_what_cannot_be_followed_is_refused_before_the_update(scheduled):
    trainer, (batch,) = torchkiln.load(scheduled[1]), targets(1)
    trainer.set_learning_rate([0.5, 0.25])
    assert trainer.learning_rates == [0.5, 0.25]
    with pytest.raises(ArgumentError, match="3 learning rates for 2"):
        trainer.set_learning_rate([0.1] * 3)
    scheduler = lr_scheduler.StepLR(_two_groups(scheduled[0]), 1)
    trainer.follow(scheduler)
    trainer.step(*batch), trainer.step(*batch), scheduler.step()
    before = trainer.state_dict()
    with pytest.raises(ArgumentError, match="step=False"):
        trainer.step(*batch)
    trainer.follow(scheduler, step=False)
    for key, value in [("weight_decay", 0.0), ("eps", 0.5)]:
        scheduler.optimizer.param_groups[1][key] = value
        with pytest.raises(ArgumentError, match=rf"param_groups\.1\.{key}"):
            trainer.step(*batch)
    assert_same(trainer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("from_mlir", [False, True])
def test_irees_own_tools_take_a_step(tmp_path, from_mlir):
    model, (batch,) = Quadratic((3,)), targets(1)
    optimizer = _optimizer(model)
    exported = aot.export_training(model, *batch, optimizer=optimizer, evaluate=False)
    if from_mlir:
        exported.save_mlir(tmp_path / "model.mlir")
        command = shlex.split((tmp_path / "model.mlir").read_text().splitlines()[0].removeprefix("//"))
        subprocess.run([Path(sys.executable).with_name(command[0]), *command[1:]], cwd=tmp_path, check=True)
    else:
        exported.compile(tmp_path / "model.vmfb")
    step = iree.runtime.load_vm_flatbuffer((tmp_path / "model.vmfb").read_bytes(), driver="local-sync")["step"]
    for _ in range(3):
        assert_same(torch.tensor(step(batch[0].numpy()).to_host()), eager_step(model, optimizer, batch))


def test_other_modules_keep_methods_with_a_trainers_names():
    programs = aot.FxProgramsBuilder(nn.Identity())
    for name in ("update", "evaluate", "follow"):
        programs.export_program(lambda _, x: x + 1, args=(torch.ones(1),), name=name)
    run = torchkiln.load(aot.export(programs).compile())
    assert_same(run.follow(run.evaluate(run.update(torch.ones(1)))), torch.tensor([4.0]))


class Sample(nn.Module):
    """Release 0.1 wrote checkpoints of it after two steps."""

    def __init__(self):
        super().__init__()
        self.unused, self.weight = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.arange(3.0))

    def forward(self, x):
        return ((self.weight - x).square().sum(),)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_earlier_checkpoints_resume(name):
    model, data = Sample(), [(torch.full((3,), float(number)),) for number in range(3)]
    optimizer = AdamW(model.parameters(), lr=0.1) if name == "adamw" else _optimizer(model)
    trainer = trainer_for(model, data[0], optimizer, evaluate=False)
    for batch in data:
        before = copy.deepcopy(model.state_dict())
        eager_step(model, optimizer, batch)
    trainer.load_checkpoint(SAMPLES / f"format1-{name}.safetensors")
    trainer.step(*data[-1])
    assert_same_update(before, trainer.state_dict(), model.state_dict())
