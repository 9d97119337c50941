"""Products of floats that are first rounded to bf16, where the user asks for that."""

from __future__ import annotations

import numpy as np

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.dtypes import bfloat16, float32
from torchkiln.lowering.ir.opcodes import Opcode
from torchkiln.lowering.ir.products import Contraction
from torchkiln.lowering.ir.scalar import const
from torchkiln.lowering.ir.tensor import Node
from torchkiln.lowering.kernels.bases.dot_gemm import DotGemm
from torchkiln.lowering.targets import dots


class Bfloat16Gemm(DotGemm):
    arithmetic = "bfloat16"

    @classmethod
    def match(cls, node: Node, cpu: Cpu) -> Bfloat16Gemm | None:
        if cpu.bfloat16_dot is None or type(node) is not Contraction or node.dtype is not float32:
            return None
        left = node.left.args[0] if node.left.op is Opcode.CAST and node.left.args[0].dtype is bfloat16 else node.left
        return cls(node, left, node.right, const(0, float32)) if cls._fits(node, node.right) else None

    def _dot(self, cpu: Cpu, weights: np.ndarray | None) -> dots.Dot:
        assert cpu.bfloat16_dot
        return dots.DOTS[cpu.bfloat16_dot]

    def _matrix_dot(self, cpu: Cpu) -> dots.MatrixDot | None:
        return dots.MATRIX_DOTS[bfloat16] if cpu.bfloat16_matrix else None
