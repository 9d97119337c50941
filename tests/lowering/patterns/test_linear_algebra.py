"""Dense linear algebra, against eager. Vectors that are unique only up to a phase are compared in products."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.export import Dim

from tests.support import assert_matches_eager, compiled
from torchkiln.errors import ExecutionError

DTYPES = [torch.float32, torch.complex128]


def well_conditioned(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype) + 4 * torch.eye(*shape[-2:], dtype=dtype).flip(0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_factorizations_and_solves(dtype):
    def algebra(a, b):
        factor = linalg.cholesky(a @ a.mH)
        return (
            factor,
            torch.cholesky_solve(b, factor),
            linalg.solve(a, b),
            linalg.solve(a, b.mT, left=False),
            linalg.inv(a),
            linalg.det(a),
            linalg.slogdet(a),
            linalg.lu(b),
            linalg.qr(b, "complete"),
            linalg.qr(b.mT),
            linalg.solve_triangular(factor.mT, b[0], upper=True),
            linalg.matrix_exp(a / 4),
            linalg.det(a[:, :0, :0]),
        )

    assert_matches_eager(algebra, well_conditioned(2, 5, 5, dtype=dtype), torch.randn(2, 5, 3, dtype=dtype))


def spectra(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    values, vectors = linalg.eigh(a @ a.mH)
    rebuilt = (u * s.unsqueeze(-2)) @ vh, (vectors * values.unsqueeze(-2)) @ vectors.mH
    return s, values, rebuilt, u.mH @ u, vh @ vh.mH, vectors.mH @ vectors, linalg.pinv(a)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_spectra_of_full_and_deficient_rank(dtype):
    a = torch.randn(4, 9, 12, dtype=dtype)
    a[1], a[2], a[3] = 0, 1, torch.eye(9, 12) * 1e-140
    assert_matches_eager(spectra, a)


def test_matrices_of_any_size():
    def algebra(a):
        gram = a.mT @ a + torch.eye(a.shape[1])
        return linalg.svdvals(a), linalg.eigvalsh(gram), linalg.inv(gram), linalg.cholesky(gram)

    more = [(torch.randn(*shape, dtype=torch.float64),) for shape in ((40, 33), (3, 2))]
    dynamic = ({0: Dim.AUTO, 1: Dim.AUTO},)
    assert_matches_eager(algebra, torch.randn(6, 4, dtype=torch.float64), dynamic_shapes=dynamic, more_args=more)


def test_failures_raise_as_in_eager():
    good = torch.eye(3)
    run = compiled(lambda a, b, c: (linalg.inv(a), linalg.cholesky(b), linalg.svdvals(c)), good, good, good)
    for arguments, reason in [
        ((torch.ones(3, 3), good, good), "singular"),
        ((good, -good, good), "not positive-definite"),
        ((good, good, good * torch.nan), "non-finite"),
    ]:
        with pytest.raises(ExecutionError, match=reason):
            run(*arguments)
    assert_matches_eager(lambda a: (linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, a.det()), torch.ones(3, 3))


@pytest.mark.parametrize("dtype", [pytest.param(torch.float64, marks=pytest.mark.long), torch.complex128])
def test_indefinite_and_overdetermined_systems(dtype):
    def algebra(a, b):
        factors = linalg.ldl_factor(a + a.mH, hermitian=True)
        return (
            factors,
            linalg.ldl_solve(*factors, b, hermitian=True),
            linalg.lstsq(b, a[0].expand_as(a), driver="gelsd"),
        )

    assert_matches_eager(algebra, torch.randn(6, 7, 7, dtype=dtype), torch.randn(6, 7, 2, dtype=dtype))


def test_least_squares_of_deficient_rank():
    a, b = torch.ones(4, 2, dtype=torch.float64), torch.randn(4, 1, dtype=torch.float64)
    assert_matches_eager(lambda a, b: linalg.lstsq(a, b, driver="gelsd").solution, a, b)
    run = compiled(lambda a, b: linalg.lstsq(a, b, driver="gelsd").residuals, torch.randn_like(a), b)
    with pytest.raises(ExecutionError, match="no residuals"):
        run(a, b)


def test_distances():
    def distances(a, b):
        return [torch.cdist(a, b, p) for p in (0, 1, 2, 2.5, torch.inf)], F.pdist(b), F.pdist(b, 1), F.pdist(b[:1])

    assert_matches_eager(distances, torch.randn(2, 4, 5), torch.randn(7, 5))
