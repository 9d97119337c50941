"""Dense linear algebra in terms of the factorizations and the triangular solve, which have patterns."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchkiln.frontend.decompositions import decomposition
from torchkiln.frontend.tracing.control_flow import while_loop

aten = torch.ops.aten
solve_triangular = torch.linalg.solve_triangular

torch.library.define("torchkiln::checked", "(Tensor x, Tensor holds, str message) -> Tensor")
torch.library.register_fake("torchkiln::checked", lambda x, *_: torch.empty_like(x))


def _adjoint(a: Tensor) -> Tensor:
    return a.mT.conj_physical()


def _identity_like(a: Tensor) -> Tensor:
    steps = torch.arange(a.shape[-1])
    return (steps[:, None] == steps).to(a.dtype).expand(a.shape)


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


def _widened(a: Tensor) -> Tensor:
    return a.to(torch.complex128 if a.is_complex() else torch.float64)


def _is_vector_case(a: Tensor, b: Tensor) -> bool:
    """PyTorch's rule for when a right-hand side is a batch of vectors."""
    same = b.dim() == a.dim() - 1 and all(statically_known_true(x == y) for x, y in zip(a.shape, b.shape, strict=False))
    return b.dim() == 1 or same


def _rows_at(b: Tensor, rows: Tensor) -> Tensor:
    b, rows = torch.broadcast_tensors(b, rows.unsqueeze(-1))
    return b.gather(-2, rows)


@decomposition(aten.linalg_lu_solve)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _adjoint(lu_solve(lu, pivots, _adjoint(b), adjoint=not adjoint))
    permutation = torch.lu_unpack(lu, pivots, unpack_data=False)[0] != 0
    steps = torch.arange(lu.shape[-1])
    if adjoint:
        y = solve_triangular(_adjoint(lu), b, upper=False)
        return _rows_at(
            solve_triangular(_adjoint(lu), y, upper=True, unitriangular=True), (permutation * steps).sum(-1)
        )
    y = solve_triangular(lu, _rows_at(b, (permutation.mT * steps).sum(-1)), upper=False, unitriangular=True)
    return solve_triangular(lu, y, upper=True)


@decomposition(aten._linalg_solve_ex)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    lu, pivots, info = torch.linalg.lu_factor_ex(a)
    if check_errors:
        aten._linalg_check_errors(info, "linalg.solve_ex", is_matrix=a.dim() == 2)
    if _is_vector_case(a, b):
        return lu_solve(lu, pivots, b.unsqueeze(-1), left=left).squeeze(-1), lu, pivots, info
    return lu_solve(lu, pivots, b, left=left), lu, pivots, info


@decomposition(aten.linalg_inv_ex)
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    result, _, _, info = solve(a, _identity_like(a), check_errors=check_errors)
    return result, info


@decomposition(aten.linalg_lu)
def lu(a: Tensor, *, pivot: bool = True) -> Any:
    return tuple(torch.lu_unpack(*torch.linalg.lu_factor_ex(a, pivot=pivot)[:2]))


def _parity(pivots: Tensor) -> Tensor:
    return 1 - 2 * ((pivots != torch.arange(1, pivots.shape[-1] + 1)).sum(-1) & 1)


@decomposition(aten._linalg_det)
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    return _diagonal(lu).prod(-1) * _parity(pivots), lu, pivots


@decomposition(aten._linalg_slogdet)
def log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    return _diagonal(lu).sgn().prod(-1) * _parity(pivots), _diagonal(lu).abs().log().sum(-1), lu, pivots


@decomposition(aten.triangular_solve)
def triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    solution = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return solution, a.expand(*solution.shape[:-2], *a.shape[-2:])


@decomposition(aten.cholesky_solve, aten._cholesky_solve_helper)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = _adjoint(factor) if upper else factor
    return solve_triangular(_adjoint(lower), solve_triangular(lower, b, upper=False), upper=True)


@decomposition(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    aten._linalg_check_errors((_diagonal(factor) == 0).sum(-1).int(), "cholesky_inverse", is_matrix=factor.dim() == 2)
    return cholesky_solve(_identity_like(factor), factor, upper)


def _default_tolerance(a: Tensor) -> Tensor:
    return torch.full((), torch.sym_max(*a.shape[-2:]), dtype=torch.float64) * torch.finfo(a.dtype).eps


def _inverted(values: Tensor, absolute: Any, relative: Any) -> Tensor:
    """The reciprocals of those singular values or eigenvalues that count, and zero for the others."""
    largest = torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1)
    threshold = (largest * relative).clamp(min=absolute).unsqueeze(-1)
    return torch.where(values.abs() > threshold, values.reciprocal(), 0)


@decomposition(aten.linalg_pinv.atol_rtol_tensor)
def pseudo_inverse(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    if rtol is None:
        rtol = _default_tolerance(a) if atol is None else torch.where(atol > 0, 0, _default_tolerance(a))
    if hermitian:
        values, u = torch.linalg.eigh(a)
        v = u
    else:
        u, values, vh = torch.linalg.svd(a, full_matrices=False)
        v = _adjoint(vh)
    return (v * _inverted(values, 0 if atol is None else atol, rtol).to(values.dtype).unsqueeze(-2)) @ _adjoint(u)


@decomposition(aten.linalg_lstsq)
def least_squares(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    driver, is_vector = (driver or "gelsy").lower(), _is_vector_case(a, b)
    b = b.unsqueeze(-1) if is_vector else b
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    relative = _default_tolerance(a) if rcond is None else torch.finfo(a.dtype).eps / 2 if rcond < 0 else rcond
    inverted = _inverted(values, 0, 0 if driver == "gels" else relative)
    solution = _adjoint(vh) @ (inverted.unsqueeze(-1) * (_adjoint(u) @ b))
    rank, residuals = (inverted != 0).sum(-1), values.new_zeros(0)
    if driver == "gels":
        aten._linalg_check_errors((values.shape[-1] - rank).int(), "linalg.lstsq", is_matrix=a.dim() == 2)
    if driver != "gelsy" and a.shape[-2] > a.shape[-1]:
        residuals = (a @ solution - b).abs().square().sum(-2)
        message = "linalg.lstsq has no residuals for a matrix that lacks full rank"
        residuals = torch.ops.torchkiln.checked(residuals, rank == a.shape[-1], message)
    return (
        solution.squeeze(-1) if is_vector else solution,
        residuals,
        rank.new_zeros(0) if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else values.new_zeros(0),
    )


@decomposition(aten.linalg_eig, aten._linalg_eigvals)
def general_eigenvalues(a: Tensor) -> Any:
    raise NotImplementedError("the order of a general matrix's eigenvalues is LAPACK's own; linalg.eigh is supported")


def matrix_square_root(a: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(_widened(a))
    noise = _default_tolerance(a) * torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1, keepdim=True)
    aten._assert_async.msg((values >= -noise).all(), "linalg.matrix_sqrth: the matrix is not positive semi-definite")
    return (vectors * values.clamp(min=0).sqrt().unsqueeze(-2)) @ _adjoint(vectors)


def polar(a: Tensor) -> tuple[Tensor, Tensor]:
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    return u @ vh, _adjoint(vh) @ (values.unsqueeze(-1) * vh)


for _name, _function in (("linalg_matrix_sqrth", matrix_square_root), ("linalg_polar", polar)):
    if hasattr(aten, _name):  # older versions of PyTorch lack them
        decomposition(getattr(aten, _name))(_function)


@decomposition(aten.linalg_matrix_exp)
def matrix_exp(a: Tensor) -> Tensor:
    """Halves the matrix until 16 terms of the series suffice, and squares their sum as often."""
    if statically_known_true(a.shape[-1] <= 1):
        return a.exp()
    if a.dtype in (torch.float16, torch.bfloat16):
        raise NotImplementedError("eager gives NaN for a half-precision matrix on a CPU; convert it to float32")
    a = _widened(a)
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = torch.where(norm.isfinite(), (norm * 2).log2().ceil().clamp(0, 1100), 0)
    scaled = torch.where(norm.isfinite(), a * torch.exp2(-halvings), math.nan)
    powers = [_identity_like(a), scaled, scaled @ scaled]
    powers += [powers[2] @ scaled, powers[2] @ powers[2]]
    total = None
    for start in (12, 8, 4, 0):
        terms = sum(power / math.factorial(start + degree) for degree, power in enumerate(powers[:4]))
        total = terms if total is None else terms + total @ powers[4]

    def square(left: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return left - 1, torch.where(left > 0, value @ value, value)

    return while_loop(lambda left, _: (left > 0).any(), square, [halvings, total])[1]
