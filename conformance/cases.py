"""Which samples there are, and what eager PyTorch makes of each."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

from conformance import extremes

# The database reseeds inside random ops, which hides that they are random and cannot be exported.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPS = {op.full_name: op for op in database.op_db}
DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128""".split()  # noqa: SIM905
SUITES = ("values", "extremes", "gradients")
_MOST_SAMPLES = 400


@dataclass(frozen=True)
class Case:
    """One sample. Its name, such as `values/add/float32/3`, is enough to make it again."""

    suite: str
    op: str
    dtype: str
    index: int

    def __str__(self) -> str:
        return f"{self.suite}/{self.op}/{self.dtype}/{self.index}"

    @staticmethod
    def named(name: str) -> Case:
        suite, op, dtype, index = name.split("/")
        return Case(suite, op, dtype, int(index))


@functools.lru_cache(maxsize=64)
def _samples(suite: str, name: str, dtype: str) -> list[Any]:
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    if suite == "extremes":
        return list(extremes.samples(OPS[name], getattr(torch, dtype)))
    made = OPS[name].sample_inputs("cpu", getattr(torch, dtype), requires_grad=suite == "gradients", set_seed=False)
    return list(itertools.islice(made, _MOST_SAMPLES))


def pairs(suite: str, ops: Sequence[str], dtypes: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each op that matches a glob in `ops`, with each of `dtypes` that eager supports for it."""
    for name, op in OPS.items():
        absent = {
            "values": False,
            "extremes": not isinstance(op, extremes.KINDS),
            "gradients": not op.supports_autograd,
        }
        if absent[suite] or not any(fnmatchcase(name, glob) for glob in ops):
            continue
        supported = op.supported_backward_dtypes("cpu") if suite == "gradients" else op.supported_dtypes("cpu")
        yield from ((name, dtype) for dtype in dtypes if getattr(torch, dtype) in supported)


def choose(suite: str, op: str, dtype: str, count: int, seed: int) -> list[Case]:
    """`count` samples at random, or all for 0. A larger count keeps those of a smaller one."""
    indices = list(range(len(_samples(suite, op, dtype))))
    random.Random(f"{seed}/{op}/{dtype}").shuffle(indices)
    return [Case(suite, op, dtype, index) for index in indices[: count or None]]


def copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


class Sample:
    """A case as a function of its tensors, with every other argument fixed."""

    def __init__(self, case: Case) -> None:
        self.case, self.op = case, OPS[case.op]
        self.given = _samples(case.suite, case.op, case.dtype)[case.index]
        arguments = self.given.input, self.given.args, self.given.kwargs
        self._leaves, self._structure = pytree.tree_flatten(arguments, is_leaf=lambda x: isinstance(x, torch.Size))
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, Any, Any]:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def call(self, *tensors: torch.Tensor) -> Any:
        first, args, kwargs = self.arguments(tensors)
        return self.op(first, *args, **kwargs)

    def results(self, *tensors: torch.Tensor) -> list[Any]:
        return pytree.tree_leaves(self.call(*tensors))

    def loss(self, *tensors: torch.Tensor) -> torch.Tensor:
        """A sum of the differentiable results, with a different weight for each element."""
        total = torch.zeros((), dtype=torch.float64)
        for result in pytree.tree_leaves(self.given.output_process_fn_grad(self.call(*tensors))):
            if isinstance(result, torch.Tensor) and (result.is_floating_point() or result.is_complex()):
                flat = (torch.view_as_real(result.resolve_conj()) if result.is_complex() else result).reshape(-1)
                total = total + (flat * ((torch.arange(flat.numel()) * 5 % 13 - 6.5) / 4).to(flat.dtype)).sum()
        return total

    def expected(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Eager's results and then the arguments as the op leaves them; or eager's gradients."""
        tensors = copies(tensors)
        if self.case.suite != "gradients":
            return [*self.results(*tensors), *tensors]
        leaves = [new.requires_grad_() for new, old in zip(tensors, self.tensors) if old.requires_grad]
        return list(torch.autograd.grad(self.loss(*tensors), leaves, materialize_grads=True))

    def __str__(self) -> str:
        def brief(x: torch.Tensor) -> str:
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"

        return str(pytree.tree_map_only(torch.Tensor, brief, self.arguments(self.tensors))).replace("'", "")[:240]
