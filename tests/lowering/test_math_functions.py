"""Our own mathematical functions, against mpmath for accuracy and against eager at the special values."""

import math

import mpmath as mp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import special

from tests.support import assert_same, compiled

COUNT = 150
INF, NAN = math.inf, math.nan
EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -2.5, 1e-20, 100.0, -1000.0, 1e30, -1e30, INF, -INF, NAN]


def evenly(low, high):
    return np.random.default_rng(0).uniform(low, high, COUNT)


def by_decade(low, high):
    return 10 ** evenly(low, high)


def signed(values):
    return values * (-1) ** np.arange(COUNT)


# name: the function, its exact form, arguments, the most units in the last place, and the value below which
# the error is absolute. That is for functions with zeros that no float argument pins down.
FUNCTIONS = {
    "exp": (torch.exp, mp.exp, evenly(-86, 88.7), 3, 0),
    "exp2": (torch.exp2, lambda x: 2**x, evenly(-125, 127.9), 3, 0),
    "expm1": (torch.expm1, mp.expm1, signed(by_decade(-4, 1.9)), 3, 0),
    "log": (torch.log, mp.log, by_decade(-37, 38), 2, 0),
    "log near 1": (torch.log, mp.log, evenly(0.5, 2), 2, 0),
    "log2": (torch.log2, lambda x: mp.log(x, 2), by_decade(-2, 2), 3, 0),
    "log10": (torch.log10, mp.log10, by_decade(-2, 2), 3, 0),
    "log1p": (torch.log1p, mp.log1p, signed(by_decade(-9, 0)), 2, 0),
    "sigmoid": (torch.sigmoid, mp.sigmoid, evenly(-30, 20), 4, 0),
    "silu": (F.silu, lambda x: x * mp.sigmoid(x), evenly(-30, 20), 4, 0),
    "tanh": (torch.tanh, mp.tanh, signed(by_decade(-3, 1.4)), 3, 0),
    "sinh": (torch.sinh, mp.sinh, signed(by_decade(-3, 1.95)), 5, 0),
    "cosh": (torch.cosh, mp.cosh, signed(by_decade(-3, 1.95)), 5, 0),
    "asinh": (torch.asinh, mp.asinh, signed(by_decade(-5, 12)), 3, 0),
    "acosh": (torch.acosh, mp.acosh, 1 + by_decade(-5, 12), 3, 0),
    "atanh": (torch.atanh, mp.atanh, evenly(-1, 1), 3, 0),
    "sin": (torch.sin, mp.sin, signed(by_decade(-2, 7)), 3, 0),
    "huge sin": (torch.sin, mp.sin, signed(by_decade(6, 38)), 3, 0),
    "cos": (torch.cos, mp.cos, signed(by_decade(-2, 12)), 3, 0),
    "tan": (torch.tan, mp.tan, signed(by_decade(-2, 12)), 4, 0),
    "asin": (torch.asin, mp.asin, evenly(-1, 1), 3, 0),
    "acos": (torch.acos, mp.acos, evenly(-1, 1), 3, 0),
    "atan": (torch.atan, mp.atan, signed(by_decade(-3, 3)), 3, 0),
    "power": (lambda x: x**12.25, lambda x: x**12.25, by_decade(-3, 3), 4, 0),
    "fmod": (lambda x: x.fmod(0.8125), lambda x: mp.fmod(x, 0.8125), by_decade(-1, 38), 0, 0),
    "erf": (torch.erf, mp.erf, signed(by_decade(-2, 0.8)), 4, 0),
    "erfc": (torch.erfc, mp.erfc, evenly(-3, 9), 8, 0),
    "erfcx": (special.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), evenly(-5, 30), 8, 0),
    "erfinv": (torch.erfinv, mp.erfinv, evenly(-1, 1), 8, 0),
    "gelu": (F.gelu, lambda x: x * mp.ncdf(x), evenly(-7, 7), 3, 1),
    "tanh gelu": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))),
        evenly(-7, 7),
        3,
        1,
    ),
}
# These are computed in float64, with cancellation, so their float64 results lose a few digits.
SPECIAL = {
    "lgamma": (torch.lgamma, lambda x: mp.log(abs(mp.gamma(x))), evenly(-10, 40), 100, 1),
    "digamma": (torch.digamma, mp.digamma, evenly(-10, 40), 100, 1),
    "tetragamma": (lambda x: torch.polygamma(2, x), lambda x: mp.psi(2, x), evenly(-3, 20), 100, 1),
    "zeta": (lambda x: special.zeta(x, 0.75), lambda x: mp.zeta(x, 0.75), 1 + by_decade(-2, 1.5), 100, 0),
    "igamma": (
        lambda x: torch.igamma(x, x + 0.5),
        lambda x: mp.gammainc(x, 0, x + 0.5, True),
        np.ceil(by_decade(0, 3)),
        1000,
        1,
    ),
    "i0e": (special.i0e, lambda x: mp.besseli(0, x) / mp.exp(abs(x)), evenly(-40, 40), 100, 0),
    "i1": (special.i1, lambda x: mp.besseli(1, x), evenly(-40, 40), 100, 0),
    "j0": (special.bessel_j0, mp.j0, evenly(-20, 20), 100, 1),
    "y1": (special.bessel_y1, lambda x: mp.bessely(1, x), evenly(0, 20)[:30].repeat(5), 100, 1),
    "k0": (special.modified_bessel_k0, lambda x: mp.besselk(0, x), by_decade(-2, 1.5)[:30].repeat(5), 100, 0),
    "airy": (special.airy_ai, mp.airyai, evenly(-12, 6), 100, 1),
}
ALL = FUNCTIONS | SPECIAL


@pytest.fixture(scope="module", params=[torch.float32, torch.float64], ids=str)
def results(request):
    """For each function, its arguments (the special values last) and what the compiled module gives."""
    arguments = [torch.tensor([*entry[2], *EDGES], dtype=request.param) for entry in ALL.values()]
    run = compiled(lambda *xs: [entry[0](x) for entry, x in zip(ALL.values(), xs)], *arguments)
    return dict(zip(ALL, zip(arguments, run(*arguments))))


@pytest.mark.parametrize("name", ALL)
def test_error_in_last_places(results, name):
    _, exact, _, allowed, floor = ALL[name]
    arguments, values = (each[:COUNT] for each in results[name])
    if name in SPECIAL and values.dtype == torch.float32:
        allowed = 1
    with mp.workdps(60 if name == "fmod" else 25):
        truths = {x: mp.re(exact(mp.mpf(x))) for x in set(arguments.tolist())}
        pairs = [(truths[x], y) for x, y in zip(arguments.tolist(), values.tolist())]
        errors = [float(abs(y - truth) / (max(abs(truth), floor) or 1)) for truth, y in pairs]
    assert np.max(errors) / torch.finfo(values.dtype).eps <= allowed, f"at {arguments[np.argmax(errors)]}"


@pytest.mark.parametrize("name", ALL)
def test_special_values_are_eagers(results, name):
    arguments, values = (each[COUNT:] for each in results[name])
    expected = ALL[name][0](arguments.double()).to(values.dtype)
    assert_same(values, expected, rtol=1e-5, atol=1e-6)
    if name in FUNCTIONS and "gelu" not in name:
        assert values[:2].signbit()[expected[:2] == 0].tolist() == expected[:2].signbit()[expected[:2] == 0].tolist()


def test_whole_powers_and_their_logarithms_are_exact():
    def model(base, exponent, tens):
        return base**exponent, tens.log10(), torch.exp2(exponent).log2()

    for dtype in (torch.float32, torch.float64):
        exponent = torch.arange(11, dtype=dtype)
        arguments = torch.tensor([[2], [3], [-4], [10]], dtype=dtype), exponent, 10**exponent
        assert_same(compiled(model, *arguments)(*arguments), model(*arguments), rtol=0, atol=0)
