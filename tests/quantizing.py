"""Models as torchao's own flows quantize them."""

from __future__ import annotations

import copy
import warnings

import torch
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack


def xnnpack_quantizer(**options):
    return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(**options))


def x86_quantizer(**options):
    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**options))


def converted(model, args, quantizer, *, reference=False, qat=False):
    with warnings.catch_warnings(action="ignore"):
        graph = torch.export.export(copy.deepcopy(model).train(qat), args).module()
        prepared = (prepare_qat_pt2e if qat else prepare_pt2e)(graph, quantizer)
        with torch.no_grad():
            prepared(*args)
        result = convert_pt2e(prepared, use_reference_representation=reference)
        return pt2e.move_exported_model_to_eval(result) if qat else result


def products_of(artifact):
    """The kind and the arithmetic of each kernel that multiplies."""
    return [(kernel.kind, kernel.dtype) for kernel in artifact.metadata.kernels["main"] if kernel.flops]


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
