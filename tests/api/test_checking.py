"""`compile` runs the artifact on the examples. A fault is planted as a user could: by a wrong decomposition."""

import copy

import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_matches_eager, assert_same, compiled
from torchkiln import aot
from torchkiln.frontend.training import optimizers

pytestmark = pytest.mark.filterwarnings("ignore:the model is in training mode")


@torch.library.custom_op("checking::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)
double.register_autograd(lambda _, gradient: gradient * 2)
aot.register_decomposition(double)(lambda x: x * 2.01)


class WrongBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, gradient: double(gradient))


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layer, self.body = nn.Linear(4, 4), body
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        return self.body(self, x)


def _changes_state(net, x):
    net.total.copy_(double(x[0]))
    return x + 1


def _changes_argument(net, x):
    x.copy_(double(x))


X = torch.linspace(-1, 2, 12).view(3, 4)


@pytest.mark.parametrize(
    "body, named",
    [
        (lambda net, x: {"fine": x + 1, "wrong": double(net.layer(x))}, r"result\['wrong'\]"),
        (lambda net, x: (torch.rand_like(x), double(x)), r"result\[1\]"),
        (_changes_state, "the state total"),
        (_changes_argument, "the argument x"),
    ],
)
def test_a_wrong_artifact_is_refused_and_not_saved(body, named, tmp_path):
    with pytest.raises(torchkiln.ExportError, match=f"does not give eager's answer.*{named} is off"):
        aot.export(Net(body), X.clone()).compile(tmp_path / "model.vmfb")
    assert not list(tmp_path.iterdir())


def test_every_way_in_is_checked():
    model = Net(lambda net, x: double(net.layer(x)))
    builder = aot.FxProgramsBuilder(model)
    builder.export_program(lambda net, x: net(x), args=(X,), name="wrong")
    ready, bare = torch.export.export(model, (X,)), torch.export.export(model, (X,)).run_decompositions()
    bare.example_inputs = None
    for exported in (*map(aot.export, (builder, ready, bare)), aot.export(model, X, external_weights=True)):
        with pytest.raises(torchkiln.ExportError, match="does not give eager's answer"):
            exported.compile()


def test_an_unchecked_artifact_in_the_cache_does_not_pass_for_a_checked_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHKILN_CACHE_MB", "10")
    model = Net(lambda net, x: double(x))
    unchecked, checked = (aot.export(model, X, verify=verify) for verify in (False, True))
    assert_same(torchkiln.load(unchecked.compile())(X), X * 2.01)
    with pytest.raises(torchkiln.ExportError, match="does not give eager's answer"):
        checked.compile()
    assert "checking.double" in str(checked.compare(X))


def test_a_wrong_gradient_is_refused():
    model = Net(lambda net, x: WrongBackward.apply(net.layer(x)).square().mean())
    exported = aot.export_training(model, X, optimizer=torch.optim.SGD(model.parameters()), evaluate=False)
    with pytest.raises(torchkiln.ExportError, match=r"compiled gradients.*layer\.(weight|bias)"):
        exported.compile()


def test_a_wrong_update_is_refused(monkeypatch):
    """The fault is planted in the compiled update: it keeps the weights as they are."""
    monkeypatch.setattr(optimizers.Optimizer, "update", lambda *_: {})
    model = Net(lambda net, x: net.layer(x).square().mean())
    exported = aot.export_training(model, X, optimizer=torch.optim.Adam(model.parameters(), 1e-4), evaluate=False)
    with pytest.raises(torchkiln.ExportError, match=r"the update of layer\.weight"):
        exported.compile()


def test_the_model_may_change_between_the_export_and_the_compile():
    model = Net(lambda net, x: net.layer(x))
    builder = aot.FxProgramsBuilder(model)
    builder.export_program(lambda net, x: net(x), args=(X,), name="main")
    direct, first = aot.export(model, x := X.clone()), copy.deepcopy(model)
    nn.init.normal_(model.layer.weight), x.zero_()
    assert_same(torchkiln.load(direct.compile())(X), first(X).detach())
    assert_same(torchkiln.load(aot.export(builder).compile())(X), model(X).detach())


def test_rounding_and_free_choices_are_not_taken_for_faults():
    nearly_singular = torch.randn(24, 24).double().svd()
    nearly_singular = (nearly_singular.U * torch.logspace(0, -5.5, 24) @ nearly_singular.V.T).float()
    weight = torch.randn(256, 256)

    def sensitive(x, ties):
        cancelling = (x @ weight - (x @ weight).mean(0)).sum(0)
        return torch.linalg.inv(nearly_singular + x[0, 0] * 0), cancelling, (x @ weight * 1000).floor()

    def free(x, ties):
        return ties.topk(20).indices, torch.linalg.svd(x[:6, :6]).U

    x, ties = torch.randn(64, 256), torch.arange(100) % 3
    for function in (sensitive, free):
        ours = compiled(function, x, ties)(x, ties)
        assert not all(torch.allclose(a, b, 1e-4, 0) for a, b in zip(ours, function(x, ties))), "nothing was excused"


def test_an_uninitialized_example_is_no_fault():
    model, garbage = (
        nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)),
        torch.tensor([[3e38, -3e38, torch.nan, 1e-41]] * 3),
    )
    garbage[1, 2] = 1e25
    assert_same(compiled(model, garbage)(X), model(X).detach())


def test_an_example_that_eager_rejects_is_refused():
    with pytest.raises(torchkiln.ExportError, match="do not fit Embedding: index out of range"):
        aot.export(nn.Embedding(10, 4), torch.tensor([10, 3]))
    with pytest.raises(torchkiln.ExportError, match="cannot be verified.*index out of range"):
        aot.export(torch.export.export(nn.Embedding(10, 4), (torch.tensor([10, 30]),)))
    table = nn.Embedding(10, 4)
    assert_same(compiled(table, torch.tensor([10, 3]), verify=False)(torch.tensor([1, 2])), table.weight[1:3].detach())


def test_fake_examples_are_refused():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    with pytest.raises(torchkiln.ExportError, match="cannot be verified.*fake"):
        aot.export(lambda x: x + 1, fake)


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4), (1, 4), (2, 1, 4)])
def test_one_row_of_a_linear_layer_with_a_bias_for_each_row(shape):
    weight, bias = torch.randn(4, 4), torch.randn(shape)
    assert_matches_eager(lambda x: nn.functional.linear(x, weight, bias)[:, -1], torch.randn(2, 5, 4))
