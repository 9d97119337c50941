"""Python code that reads a tensor's values, within one graph."""

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from tests.support import assert_matches_eager, assert_same, compiled
from torchkiln import aot

X = torch.arange(1.0, 7)


def test_int_float_and_tolist_work_as_item_does():
    def read(x, counts):
        first, second = counts.tolist()
        longest = int(counts.max())
        assert isinstance(longest, int | torch.SymInt)
        torch._check(first >= 0), torch._check(first <= 6), torch._check(longest >= 0)
        return x[:first] * second, torch.arange(longest), x / float(x.mean()), x + int(-x[1] * 1.4), float(counts[0])

    assert_matches_eager(read, X, torch.tensor([2, 4]), more_args=[(X * 3, torch.tensor([5, 0]))])


def test_distributions_check_their_arguments_in_the_artifact():
    def policy(scale, action, logits, choice):
        moves = torch.distributions.Normal(action * 0.5, scale, validate_args=True)
        picks = torch.distributions.Categorical(logits=logits, validate_args=True)
        return moves.log_prob(action), picks.log_prob(choice), picks.entropy()

    good = X, X.cos(), torch.randn(3, 4), torch.tensor([0, 3, 1])
    run = assert_matches_eager(policy, *good, more_args=[(X * 2, X.sin(), *good[2:])])
    with pytest.raises(torchkiln.ExecutionError, match="the model's own check"):
        run(-X, *good[1:])


def _asserts(x):
    assert (x > 0).all(), f"negative values in {x}"
    return x.log()


def _raises_on_either(x):
    for limit in (100, 50):
        if x.isnan().any() or x.min() < 0 or x.max() > limit:
            raise ValueError(", ".join(str(each) for each in x))
    return x.log()


def _raises_otherwise(x):
    if x.min().item() > 0:
        return x.log()
    raise ValueError


@pytest.mark.parametrize("function", [_asserts, _raises_on_either, _raises_otherwise])
def test_a_branch_that_only_raises_becomes_a_check(function):
    run = assert_matches_eager(function, X, more_args=[(X * 2,)])
    with pytest.raises(torchkiln.ExecutionError):
        run(-X)


def _asserted_number(x, n):
    torch._check((count := n.item()) == 2)
    return x * count


def _asserted_truth(x, n):
    torch._check((n == 2).item())
    return x * 2


def _asserted_falsehood(x, n):
    if (n != 2).item():
        raise ValueError
    return x * 2


def _asserted_size(x, n):
    torch._check(len(chosen := x[x > n]) == 4)
    return chosen.view(2, 2).sum(0)


def _asserted_equal_to_a_size(x, n):
    torch._check((count := (n * 3).item()) == x.shape[0])
    return x * count


@pytest.mark.parametrize(
    "function", [_asserted_number, _asserted_truth, _asserted_falsehood, _asserted_size, _asserted_equal_to_a_size]
)
def test_a_value_that_the_model_asserts_is_checked(function):
    run = assert_matches_eager(function, X, torch.tensor(2), dynamic_shapes=({0: torch.export.Dim.AUTO}, None))
    with pytest.raises(torchkiln.ExecutionError):
        run(X, torch.tensor(3))


def test_values_are_fixed_only_on_request_and_then_checked():
    def tiled(x, grid):
        height, width = grid.tolist()
        rows = [x.view(height, width)[row] * x.max().item() for row in range(height)]
        return torch.stack(rows) if x.sum() > 0 else -x

    grid = torch.tensor([2, 3])
    with pytest.raises(torchkiln.ExportError, match="fix_values=True(.|\n)*torchkiln.optimize"):
        aot.export(tiled, X, grid)
    run = compiled(tiled, X, grid, fix_values=True)
    assert_same(run(X * 2, grid), tiled(X * 2, grid))
    for other in ((-X, grid), (X, grid.flip(0))):
        with pytest.raises(torchkiln.ExecutionError):
            run(*other)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = torch.jit.script(_Gate())

    def forward(self, x):
        return self.gate(x)


class _Gate(nn.Module):
    def forward(self, x):
        return x if bool(x.sum() > 0) else -x


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*[Ss]parse")
@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: lambda x: torch.from_numpy(np.tanh(x.numpy())), "NumPy"),
        (lambda: lambda x: torch.as_tensor(np.sort(np.asarray(x))), "NumPy"),
        (lambda: lambda x, matrix=torch.eye(6).to_sparse(): matrix @ x[:, None], "sparse"),  # noqa: B008
        (Scripted, "gate is TorchScript"),
    ],
)
def test_a_refusal_names_its_cause_and_points_to_optimize(make, cause):
    with pytest.raises(torchkiln.TorchkilnError, match=f"{cause}(.|\n)*torchkiln.optimize"):
        aot.export(make(), X)
