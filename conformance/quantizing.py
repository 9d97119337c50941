"""Models as torchao's own PT2E flow quantizes them."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

import torchkiln
from torchkiln import aot


def xnnpack_quantizer(**options: Any) -> Any:
    return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(**options))


def x86_quantizer(**options: Any) -> Any:
    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**options))


def converted(model: Any, args: tuple[Any, ...], quantizer: Any, *, reference: bool = False, qat: bool = False) -> Any:
    """Calibrated on `args` themselves."""
    with warnings.catch_warnings(action="ignore"):
        graph = torch.export.export(copy.deepcopy(model).train(qat), args).module()
        prepared = (prepare_qat_pt2e if qat else prepare_pt2e)(graph, quantizer)
        with torch.no_grad():
            prepared(*args)
        result = convert_pt2e(prepared, use_reference_representation=reference)
    if qat:
        pt2e.move_exported_model_to_eval(result)
    return result


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def judged(graph: Any, float_model: Any, x: torch.Tensor) -> tuple[str, str]:
    """A verdict and its figures. A code that rounds the other way changes later ones, so results differ."""
    actual = torchkiln.load(aot.export(graph, x).compile())(x)
    with torch.no_grad():
        expected = float_model(x)
        ours, theirs = relative_error(actual, expected), relative_error(graph(x), expected)
    return "matches" if ours <= 1.25 * theirs else "wrong", f"{ours:.4f} from float, PyTorch {theirs:.4f}"
