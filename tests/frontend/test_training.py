"""Compiled training steps follow eager's, loss for loss and update for update."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW

import torchkiln
from conformance.updates import assert_same_update
from examples import train_digits
from tests.support import assert_same
from torchkiln import aot
from torchkiln.errors import ExportError, IndexOutOfRangeError


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x, labels):
        logits = self.net(x)
        return F.cross_entropy(logits, labels), logits


def perceptron(*middle):
    return Classifier(nn.Linear(5, 8), nn.Tanh(), *middle, nn.Linear(8, 3))


def batches(*shape, count=3, classes=3, dtype=torch.float32):
    return [(torch.randn(shape, dtype=dtype), torch.randint(classes, shape[:1])) for _ in range(count)]


def trainer_for(model, batch, optimizer, **options):
    return torchkiln.load(aot.export_training(model, *batch, optimizer=optimizer, **options).compile())


def eager_step(model, optimizer, batch, clip=lambda parameters: None):
    optimizer.zero_grad()
    loss = model(*batch)[0]
    loss.backward()
    clip(model.parameters())
    optimizer.step()
    return loss


def load_into(model, tensors):
    """Without the versions that its own state dict carries, an observer would reset its `eps`."""
    state = model.state_dict()
    state.update(tensors)
    model.load_state_dict(state)


def assert_follows_eager(model, optimizer, data, clip=lambda parameters: None, share=1e-3, **options):
    trainer = trainer_for(model, data[0], optimizer, **options)
    for batch in data:
        before = trainer.state_dict()
        load_into(model, before)
        assert_same(trainer.step(*batch), eager_step(model, optimizer, batch, clip))
        assert_same_update(before, trainer.state_dict(), model.state_dict(), share=share)
    return trainer


def test_clipping_dynamic_batches_and_an_optimizer_that_has_already_stepped():
    model, data = perceptron(), batches(6, 5) + batches(1, 5, count=1) + batches(9, 5, count=1)
    optimizer = SGD(model.parameters(), lr=0.5, momentum=0.9)
    eager_step(model, optimizer, data[0])

    def clip(parameters):
        parameters = list(parameters)
        nn.utils.clip_grad_value_(parameters, 0.05)
        nn.utils.clip_grad_norm_(parameters, 0.1)

    batch = torch.export.Dim("batch")
    options = {"max_grad_value": 0.05, "max_grad_norm": 0.1, "dynamic_shapes": ({0: batch}, {0: batch})}
    assert_follows_eager(model, optimizer, data, clip, **options)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused, self.teacher = (nn.Linear(5, 5) for _ in range(5))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm = nn.Sequential(nn.BatchNorm1d(5), nn.BatchNorm1d(5).eval())

    def forward(self, x, labels):
        with torch.no_grad():
            target = self.teacher(x)
        hidden = torch.utils.checkpoint.checkpoint(self.frozen, self.first(x), use_reentrant=False)
        logits = self.tied(Reverse.apply(self.norm(hidden), 0.5))
        return (F.cross_entropy(logits, labels) + F.mse_loss(logits, target),)


def test_frozen_unused_and_tied_parameters_and_custom_gradients():
    model, data = Irregular(), batches(6, 5)
    trainer = assert_follows_eager(model, SGD(model.parameters(), lr=0.1, weight_decay=0.1), data)
    before = trainer.state_dict()
    loss, gradients = trainer.gradients(*data[0])
    assert_same(trainer.state_dict(), before)
    model.zero_grad()
    (expected,) = model(*data[0])
    expected.backward()
    assert_same((loss, gradients), (expected, {n: p.grad for n, p in model.named_parameters() if p.requires_grad}))
    assert gradients["unused.weight"] is None
    model.load_state_dict(before)


def test_learning_rate_bad_labels_and_checkpoints(tmp_path):
    model, data = perceptron(nn.Dropout(0.3)), batches(6, 5, count=4)
    artifact = aot.export_training(model, *data[0], optimizer=AdamW(model.parameters(), lr=0.01)).compile()
    trainer = torchkiln.load(artifact)
    trainer.step(*data[0])
    trainer.set_learning_rate(0.0)
    before = trainer.state_dict()
    trainer.step(*data[1])
    assert_same(trainer.state_dict(), before, rtol=0, atol=0)
    trainer.set_learning_rate(0.1)
    trainer.save_checkpoint(tmp_path / "checkpoint.safetensors")
    with pytest.raises(IndexOutOfRangeError):
        trainer.step(data[2][0], data[2][1] + 3)
    resumed = torchkiln.load(artifact)
    resumed.load_checkpoint(tmp_path / "checkpoint.safetensors")
    for batch in data[2:]:
        assert_same(resumed.step(*batch), trainer.step(*batch), rtol=0, atol=0)
    assert_same(resumed.state_dict(), trainer.state_dict(), rtol=0, atol=0)

    artifact.save(tmp_path / "trainer.vmfb")
    script = (
        "import sys, numpy as np, torchkiln; trainer = torchkiln.load(sys.argv[1]);"
        "losses = [trainer.step(np.ones((6, 5), 'f'), np.zeros(6, int)) for _ in range(50)];"
        "assert losses[-1] < losses[0] / 2 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "trainer.vmfb"], check=True, timeout=120)


@pytest.mark.long
def test_cifar_convnet():
    model = Classifier(
        *(
            nn.Conv2d(3, 6, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
        ),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    assert_follows_eager(model, SGD(model.parameters(), lr=0.05, momentum=0.9), batches(32, 3, 32, 32, classes=10))


@pytest.mark.long
def test_resnet18():
    model = Classifier(torchvision.models.resnet18(num_classes=10))
    optimizer = SGD(model.parameters(), lr=0.001, momentum=0.9)
    # A ReLU input within rounding of zero may fall on either side, which moves a few gradients by more than rounding.
    assert_follows_eager(model, optimizer, batches(8, 3, 64, 64, count=2, classes=10), share=0.05, evaluate=False)


def test_transformer():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(20, 16, padding_idx=0)
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, activation="gelu", batch_first=True)

        def forward(self, tokens):
            mask = nn.Transformer.generate_square_subsequent_mask(6)
            hidden = self.layer(self.embedding(tokens[:, :-1]), mask, is_causal=True)
            return (F.cross_entropy((hidden @ self.embedding.weight.T).flatten(0, 1), tokens[:, 1:].flatten()),)

    model = Model()
    # The key's bias has no gradient but rounding noise, which Adam's default epsilon would scale up to whole steps.
    optimizer = AdamW(model.parameters(), lr=0.01, eps=1e-3)
    assert_follows_eager(model, optimizer, [(torch.randint(20, (4, 7)),) for _ in range(3)])


def test_what_cannot_be_trained_is_explained():
    model, batch = perceptron(), batches(6, 5)[0]
    optimizer = SGD(model.parameters(), lr=0.1)
    with pytest.raises(ExportError, match=r"first result must be the loss.*\(6, 3\)"):
        aot.export_training(model.net, batch[0], optimizer=optimizer)
    with pytest.raises(ExportError, match="not one of the model's"):
        aot.export_training(copy.deepcopy(model), *batch, optimizer=optimizer)
    with pytest.raises(ExportError, match="Optimizer, got SGD itself"):
        aot.export_training(model, *batch, optimizer=SGD)
    with pytest.raises(ExportError, match="max_grad_norm"):
        aot.export_training(model, *batch, optimizer=optimizer, max_grad_norm=-1)
    model.net[0].weight.register_hook(lambda gradient: gradient * 2)
    with pytest.raises(ExportError, match=r"net\.0\.weight has a backward hook"):
        aot.export_training(model, *batch, optimizer=optimizer)


@pytest.mark.long
def test_workers_on_ray_end_as_one_does_though_one_is_killed(tmp_path):
    example = Path(train_digits.__file__).with_name("train_on_ray.py")
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "Resuming after step 4" in done.stdout and "2 workers ended with the weights" in done.stdout


@pytest.mark.long
def test_the_digits_example_learns():
    assert train_digits.main() > 0.95


def test_an_argument_that_several_buffers_keep():
    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.first, self.second = nn.Buffer(torch.zeros(3, 4)), nn.Buffer(torch.zeros(3, 4))

        def forward(self, x):
            loss = (super().forward(x) - self.first + 2 * self.second).square().mean()
            self.first.copy_(x)
            self.second.copy_(x)
            return loss

    model = Remembering()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = torchkiln.load(aot.export_training(model, torch.randn(3, 4), optimizer=optimizer).compile())
    for x in torch.randn(3, 3, 4):
        optimizer.zero_grad()
        (loss := model(x)).backward()
        optimizer.step()
        assert_same(trainer.step(x), loss.detach())
