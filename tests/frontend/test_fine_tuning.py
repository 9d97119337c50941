"""Training with little memory, and training for or over quantized weights."""

import copy

import pytest
import torch
from torch import nn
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


def test_checkpoint_gives_the_same_gradients_in_less_memory():
    def gradients_and_bytes(run):
        torch.manual_seed(0)
        model, x = Blocks(run), torch.randn(512, 8)
        exported = aot.export_training(model, x, optimizer=SGD(model.parameters()), evaluate=False)
        trainer = torchkiln.load(exported.compile(), threads=1)
        allocator = trainer._session.device.allocator
        allocator.trim()  # so that it has nothing to use again
        before = allocator.statistics["device_bytes_allocated"]
        return trainer.gradients(x), allocator.statistics["device_bytes_allocated"] - before

    expected, plain = gradients_and_bytes(lambda block, x, _: block(x))
    actual, saving = gradients_and_bytes(lambda block, x, number: checkpoint(block, x, use_reentrant=number == 3))
    assert_same(actual, expected)  # so dropout's masks are the same when they are made again
    assert 0 < saving < plain / 2


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2, False), nn.Linear(2, base.out_features, False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("mode", ["weight_int8", "weight_int4"])
def test_lora_over_quantized_weights(mode):
    pytest.importorskip("torchao")
    base = torchkiln.quantize(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), mode=mode).requires_grad_(False)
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
