"""Products and convolutions of 8-bit integers, summed in int32."""

from __future__ import annotations

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import int8, int32, uint8
from torchkiln.lowering.ir.index import Size
from torchkiln.lowering.ir.known import axes_of, precomputed
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.quantized import IntegerProduct
from torchkiln.lowering.ir.rewrite import substitute
from torchkiln.lowering.ir.scalar import Scalar, const, reduction
from torchkiln.lowering.ir.tensor import Constant, Node
from torchkiln.lowering.kernels.bases.dot_gemm import DotGemm
from torchkiln.lowering.kernels.interface import KernelContext
from torchkiln.lowering.kernels.parts.multiplier import extents
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import constant_view
from torchkiln.lowering.kernels.parts.requantizing import shortened
from torchkiln.lowering.targets import dots


class IntegerGemm(DotGemm):
    arithmetic = "int8"

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> IntegerGemm | None:
        if isinstance(node, IntegerProduct) and cls._fits(node, node.weights):
            return cls(node, node.codes, node.weights, node.zero)
        return None

    def _dot(self, cpu: Cpu, weights: np.ndarray | None) -> dots.Dot:
        return dots.integer_dot(cpu, weights)

    def _matrix_dot(self, cpu: Cpu) -> dots.MatrixDot | None:
        return dots.MATRIX_DOTS[self.reads_often[0].dtype] if cpu.byte_matrix else None

    def _output(self, context: KernelContext, output: Output, right: Scalar, dot: dots.AnyDot) -> Output:
        """The kernel sums the codes as they are stored; the zero point times the weights' sum comes off afterwards."""
        zero = self.padding + {(int8, uint8): 128, (uint8, int8): -128}.get((self.reads_often[0].dtype, dot.left), 0)
        if zero is const(0, int32):
            return shortened(output)
        depth = list(self.product.depth)
        kept = [axis for axis in axes_of(right) if axis not in depth]
        position = [axis.index for axis in kept]
        if found := constant_view(right, [*kept, *depth]):
            totals = found[1].sum(tuple(range(-len(depth), 0)), np.int32)
            sums = Constant(np.asarray(totals)).stored(*position)
        else:
            total = reduction(Opcode.ADD, depth, extents(depth), right.to(int32))

            def element(*at: Size) -> Scalar:
                return substitute(total, dict(zip(kept, at, strict=True)))

            sums = context.temporary(extents(kept), int32, element, "sum of weights").at(position)
        correction = precomputed(zero * sums) if zero.op is Opcode.CONST else zero * sums
        return shortened(output.after(output.element - context.addressed(correction)))
