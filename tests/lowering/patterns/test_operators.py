"""One line for each op, on inputs where it is easy to get wrong. The lines of a table share one compiled module."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torchkiln
from tests.support import assert_matches_eager, assert_same, compiled

INF, NAN = math.inf, math.nan

# Of x and y, float32 [3, 11], which hold NaN, infinities and zeros.
FLOATS = {
    "clamp": lambda x, y: (x.clamp(-1, 2), x.clamp(y), x.clamp(2, 1), x.clamp(max=NAN), x.relu()),
    "extremes": lambda x, y: (torch.maximum(x, y), torch.fmin(x, y), x.amax(1), x.argmin(1), *x.max(0)),
    "places": lambda x, y: (x.argmax(), x.double().argmin(0), y.half().argmax(1), (x * 0).nan_to_num().argmax(1)),
    "division": lambda x, y: (x // y, x % y, torch.div(x, y, rounding_mode="trunc")),
    "power": lambda x, y: (x**y, x**2, x**-0.5, 2**y),
    "atan2": lambda x, y: (torch.atan2(x, y), torch.hypot(x, y), torch.copysign(x, y)),
    "activations": lambda x, y: (F.hardswish(x), F.hardsigmoid(x), F.elu(x), F.mish(x), F.softplus(x, 2, 5)),
    "rounding": lambda x, y: (x.round(), x.round(decimals=1), x.sign(), x.frac(), *x.frexp()),
    "nextafter": lambda x, y: torch.nextafter(x, y).view(torch.int32),
    "softmax": lambda x, y: (x.softmax(0), x.log_softmax(1), x.logsumexp(0)),
    "narrow floats": lambda x, y: (x.half() * 0.1 + y.half(), x.bfloat16() > 0.3, x.bfloat16().sum(1)),
    "bytes": lambda x, y: (x.view(torch.uint8), x[:, :10].contiguous().view(torch.int64)),
}
# Of u, uint8, and i, int8, both [3, 11] and without zeros.
INTEGERS = {
    "promotion": lambda u, i: (u + i, u * 2.5, u + torch.tensor(300), u / i, u > i, u > 200, u.sum(), i.prod(1)),
    "division": lambda u, i: (u // 7, i // i.flip(0), i % -5, i.fmod(i.flip(1)), u % u.flip(0), torch.gcd(i, u)),
    "shifts": lambda u, i: (u >> 3, i >> (i % 11), u << (u % 11), u >> (u % 11)),
    "power": lambda u, i: (i**3, i ** (i % 7 - 2), u**u),
    "wide unsigned": lambda u, i: (i.to(torch.uint32).double(), i.to(torch.uint64).float(), i.to(torch.uint16).long()),
    "reductions": lambda u, i: (
        u.argmax(),
        u.argmin(1),
        i.long().argmin(0),
        u.amin(0),
        (u > 99).all(1),
        i.any(),
        u.float().var(0),
    ),
    "gathers": lambda u, i: (u[i[0].long() % 3 - 3], u.gather(1, i.long() % 11), u.take(i.long() % 33)),
}
# Of x, float32 [2, 4, height, width], exported with both of those dynamic.
IMAGES = {
    "nearest": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 13), mode="nearest-exact")),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (4, 9), mode="bicubic", align_corners=True),
    "antialias": lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True),
    "resized bytes": lambda x: F.interpolate((x.abs() * 50).byte(), (4, 13), mode="bilinear"),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), "bilinear", "reflection", False),
    "borders": lambda x: (
        F.pad(x, (2, 1, 0, 3), "reflect"),
        F.pad(x, (2, -1, 1, 0), "replicate"),
        x.roll((1, -2), (2, 3)),
    ),
    "norms": lambda x: (F.group_norm(x, 2), F.layer_norm(x, x.shape[2:]), F.batch_norm(x, None, None, training=True)),
    "ranges": lambda x: (torch.linspace(x.min(), 2, 9), torch.arange(1, x.shape[3], 2), torch.eye(x.shape[2])),
    "windows": lambda x: (x.unfold(3, 3, 2), x.diagonal(1, 2, 3), x.triu(1)),
    "cross entropy": lambda x: F.cross_entropy(x, x.argmin(1), x[0, :, 0, 0].abs(), ignore_index=2),
}


def float_inputs():
    values = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1, -1, 2.5, -3, 0.3, 7, 1e-3, -8.25])
    return [values[torch.randint(len(values), (3, 11), generator=torch.Generator().manual_seed(s))] for s in (0, 1)]


def integer_inputs():
    values = torch.arange(33).view(3, 11) * 53 % 255 + 1
    return [values.to(torch.uint8), values.flip(1).to(torch.int8)]


def all_of(table):
    return lambda *inputs: {name: line(*inputs) for name, line in table.items()}


@pytest.mark.parametrize(
    ("table", "inputs"), [(FLOATS, float_inputs), (INTEGERS, integer_inputs)], ids=["float", "int"]
)
def test_lines_match_eager(table, inputs):
    assert_matches_eager(all_of(table), *inputs())


def test_image_lines_match_eager_at_any_size():
    assert_matches_eager(
        lambda x: all_of(IMAGES)(x),
        torch.randn(2, 4, 7, 10),
        dynamic_shapes=[{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}],
        more_args=[(torch.randn(2, 4, 19, 6),)],
    )


def test_bad_values_raise_and_leave_the_module_usable():
    def model(scores, labels, tokens, divisors):
        return F.nll_loss(scores, labels), F.embedding(tokens, scores), scores[:, tokens], tokens // divisors

    good = [torch.randn(4, 3), torch.tensor([0, 2, -100, 1]), torch.tensor([2, 0]), torch.tensor([1, -2])]
    run = compiled(model, *good)
    for place, value, error, text in [
        (1, 3, IndexError, "class label"),
        (1, -1, IndexError, "class label"),
        (2, -1, IndexError, "embedding"),
        (2, 3, IndexError, "axis of size 3"),
        (2, 2**40, IndexError, "out of range"),
        (3, 0, torchkiln.ExecutionError, "division by zero"),
    ]:
        bad = [tensor.clone() for tensor in good]
        bad[place][0] = value
        with pytest.raises(error, match=text):
            run(*bad)
        assert_same(run(*good), model(*good))


def test_what_pytorch_itself_gets_wrong_is_refused():
    def model(x):
        return torch.matrix_exp(x.half()), torch.unique_consecutive(x, dim=-1)

    with pytest.raises(torchkiln.UnsupportedError, match="(?s)gives NaN.*negative dim"):
        compiled(model, torch.randn(3, 3))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_constants_and_zeta_of_a_huge_power():
    def model(x):
        return (x + torch.full((2,), 1.5 - 2j, dtype=torch.complex32)).cfloat(), torch.special.zeta(x * 1e14, x)

    assert_matches_eager(model, torch.tensor([1.0, 3.0]))
