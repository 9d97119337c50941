"""Buffers as state, several methods, and random ops."""

import json
import re
import warnings

import pytest
import scipy.stats
import torch
from torch import nn

import torchkiln
from tests.support import assert_same, compiled
from torchkiln import aot
from torchkiln.errors import ExportError, IndexOutOfRangeError


class Notebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("pages", torch.randn(3, 4))
        self.register_buffer("position", torch.tensor([0]))

    def forward(self, token):
        self.pages.index_copy_(0, self.position, self.embedding(token))
        self.position = self.position + 1
        return self.head(self.pages)


def test_buffers_persist_and_each_load_has_its_own():
    model = Notebook()
    artifact = aot.export(model, torch.tensor([1])).compile()
    first, second = torchkiln.load(artifact), torchkiln.load(artifact)
    initial = {name: tensor.clone() for name, tensor in model.named_buffers()}
    for token in torch.tensor([[4], [7]]):
        assert_same(first(token), model(token))
    with pytest.raises(IndexOutOfRangeError):
        first(torch.tensor([10]))
    assert_same(dict(first.state_dict()), dict(model.named_buffers()))
    assert_same(dict(second.state_dict()), initial)
    second.load_state_dict(first.state_dict())
    assert_same(second(torch.tensor([2])), model(torch.tensor([2])))
    with pytest.raises(IndexOutOfRangeError):
        second(torch.tensor([2]))  # There is no fourth page.


@pytest.mark.parametrize("saved", [False, True])
def test_methods_share_weights_and_state(saved, tmp_path):
    model = Notebook()
    programs = aot.FxProgramsBuilder(model)

    @programs.export_program(args=(torch.tensor([1]),))
    def write(root, token):
        return root(token)

    @programs.export_program
    def rewind(root):
        root.position.zero_()

    @programs.export_program(name="read", kwargs={"scale": torch.tensor(1.0)})
    def _(root, scale):
        return root.head(root.pages) * scale

    with pytest.raises(ValueError, match="already"):
        programs.export_program(lambda root: None, name="read")
    if saved:
        programs.save(tmp_path / "programs.json")
        files = {name: f"programs.{index}.pt2" for index, name in enumerate(["write", "rewind", "read"])}
        assert json.loads((tmp_path / "programs.json").read_text()) == {"version": 1, "programs": files}
        programs = aot.FxPrograms.load(tmp_path / "programs.json")
    exported = aot.export(programs)
    assert len(set(re.findall(r"<(constant\d+)> : tensor<10x4xf32>", exported.mlir_module.get_asm()))) == 1
    run = torchkiln.load(exported.compile())
    run.write(torch.tensor([3]))
    assert run.rewind() is None
    assert_same(run.write(torch.tensor([5])), model(torch.tensor([5])))
    assert_same(run.read(scale=torch.tensor(2.0)), model.head(model.pages) * 2)


def test_changed_buffers_may_not_overlap():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("part", self.whole[2:])

        def forward(self, x):
            self.part.add_(x)
            return self.whole + 0

    with pytest.raises(ExportError, match="overlap"):
        aot.export(Model(), torch.ones(2))


def test_training_mode_warns_once_and_eval_does_not():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.BatchNorm1d(3)), torch.randn(4, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        aot.export(model, x)
        aot.export(model.eval(), x)
    assert [each.filename for each in caught if "training mode" in str(each.message)] == [__file__]


def test_dropout_is_seedable_and_fresh_on_each_call():
    x = torch.ones(200, 100)
    with pytest.warns(UserWarning, match="training mode"):
        run = compiled(lambda x: (nn.functional.dropout(x, 0.25), nn.functional.dropout(x, 0.25)), x)
    run.manual_seed(1)
    (a, b), (c, _) = run(x), run(x)
    assert_same(a.unique(), torch.tensor([0, 4 / 3]))
    run.manual_seed(2)
    correlations = torch.corrcoef(torch.stack([a, b, c, run(x)[0], a.roll(1, 0), a.roll(1, 1)]).flatten(1))
    assert (correlations - torch.eye(6)).abs().max() < 0.03  # 4 standard errors
    assert abs((a == 0).float().mean() - 0.25) < 0.013
    run.manual_seed(1)
    assert_same(run(x), (a, b))


def test_distributions_match_eager():
    def draw(x):
        return {
            "rand": torch.rand_like(x),
            "rand64": torch.rand(x.shape, dtype=torch.float64),
            "rand16": torch.rand(x.shape, dtype=torch.bfloat16),
            "randn": torch.randn(x.shape),
            "normal": torch.normal(x + 2, 3.0),
            "normal_": x.clone().normal_(1, 2),
            "uniform_": x.clone().uniform_(-2, 5),
            "randint": torch.randint(-3, 9, x.shape),
            "bernoulli": torch.bernoulli(x + 0.3),
            "exponential_": x.clone().exponential_(2),
            "cauchy_": x.clone().cauchy_(),
            "geometric_": x.clone().geometric_(0.2),
            "log_normal_": x.clone().log_normal_(),
            "randperm": torch.randperm(len(x)),
            "one": torch.multinomial(x[:, None] + torch.tensor([1.0, 0, 3, 6]), 1)[:, 0],
            "second": torch.multinomial(x[:, None] + torch.tensor([1.0, 0, 3, 6]), 2)[:, 1],
            "many": torch.multinomial(x[:4] + torch.tensor([1.0, 0, 3, 6]), len(x), replacement=True),
            "gamma": torch._standard_gamma(x + 0.6),
            "poisson": torch.poisson(x + 3),
            "large poisson": torch.poisson(x + 40),
        }

    x = torch.zeros(4000)
    ours, theirs = compiled(draw, x)(x), draw(x)
    for name, expected in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape), name
        assert scipy.stats.ks_2samp(ours[name].double(), expected.double(), method="asymp").pvalue > 1e-4, name
    assert_same(ours["randperm"].sort().values, torch.arange(4000))


def test_each_turn_of_a_loop_draws_anew():
    def model(x):
        def body(turn, total):
            return turn + 1, total + torch.randn_like(total)

        return torch.while_loop(lambda turn, _: turn < 16, body, (torch.tensor(0), x))[1]

    x = torch.zeros(4000)
    assert 3.8 < compiled(model, x)(x).std() < 4.2  # It would be 16 if the draws repeated.
