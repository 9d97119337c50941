"""Training with little memory, and training for or over quantized weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

import torchkiln
from tests.frontend.test_training import Classifier, assert_follows_eager, batches, load_into
from tests.support import assert_same, products_of
from torchkiln import aot


class Blocks(nn.Module):
    def __init__(self, run, count=5):
        super().__init__()
        layers = ((nn.Linear(8, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 8)) for _ in range(count))
        self.blocks, self.run = nn.ModuleList(nn.Sequential(*each) for each in layers), run

    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = x + self.run(block, x, number)
        return x.square().mean()


def gradients_and_bytes(model, x):
    exported = aot.export_training(model, x, optimizer=SGD(model.parameters()), evaluate=False)
    trainer = torchkiln.load(exported.compile(), threads=1)
    trainer.manual_seed(0)
    allocator = trainer._session.device.allocator
    allocator.trim()  # so that it has nothing to use again
    before = allocator.statistics["device_bytes_allocated"]
    return trainer.gradients(x), allocator.statistics["device_bytes_allocated"] - before


@pytest.mark.long
def test_checkpoint_gives_the_same_gradients_in_less_memory():
    model, x = Blocks(lambda block, x, _: block(x)), torch.randn(512, 8)
    expected, plain = gradients_and_bytes(model, x)
    model.run = lambda block, x, number: checkpoint(block, x, use_reentrant=number == 3)
    actual, saving = gradients_and_bytes(model, x)
    assert_same(actual, expected)  # so dropout's masks are the same when they are made again
    assert 0 < saving < plain / 2


class Attending(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.scales = nn.Parameter(torch.randn(layers, 8))

    def forward(self, x):
        for scale in self.scales:
            x = x + F.scaled_dot_product_attention(x * scale, x, x, is_causal=True)
        return x.square().mean()


def test_long_attention_keeps_no_scores_for_the_backward_pass():
    layers, length = 6, 512
    model, x = Attending(layers), torch.randn(1, 1, length, 8) / 8
    actual, used = gradients_and_bytes(model, x)
    loss = model(x)
    assert_same(actual, (loss, {"scales": torch.autograd.grad(loss, model.scales)[0]}))
    assert 0 < used < layers * length**2 * 4


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2, False), nn.Linear(2, base.out_features, False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("mode", ["torchao's int8", "weight_int4"])
def test_lora_over_quantized_weights(mode):
    ao = pytest.importorskip("torchao.quantization")
    base = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)).requires_grad_(False)
    if mode == "weight_int4":
        base = torchkiln.quantize(base, mode=mode)
    else:
        ao.quantize_(base, ao.Int8WeightOnlyConfig(set_inductor_config=False))
    model, (batch,) = Classifier(Adapted(base[0]), nn.Tanh(), base[1]), batches(16, 512, count=1)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    artifact = aot.export_training(model, *batch, optimizer=SGD(trained.values(), lr=0.1)).compile()
    trainer = torchkiln.load(artifact)
    loss, logits = model(*batch)
    assert_same(trainer.gradients(*batch), (loss, dict(zip(trained, torch.autograd.grad(loss, trained.values())))))
    assert_same(trainer.evaluate(*batch), (loss, logits))
    assert trainer.step(*batch) > trainer.step(*batch)
    assert len(artifact) < 2 * 512 * 512 * 2  # half of what the weights take as floats


def test_quantization_aware_training_ends_in_int8():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from conformance.quantizing import relative_error, xnnpack_quantizer

    network, data = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8)), batches(12, 16)
    quantizer = xnnpack_quantizer(is_per_channel=True, is_qat=True)
    prepared = pt2e.prepare_qat_pt2e(torch.export.export(network, data[0][:1]).module(), quantizer)
    model = Classifier(prepared)
    trainer = assert_follows_eager(model, SGD(model.parameters(), lr=0.1), data)
    load_into(model, trainer.state_dict())
    graph, x = pt2e.convert_pt2e(copy.deepcopy(prepared)), data[0][0]
    artifact = aot.export(graph, x).compile()
    assert [dtype for _, dtype in products_of(artifact)] == ["int8"] * 2
    assert relative_error(torchkiln.load(artifact)(x), graph(x)) < 0.02  # a code may round the other way
