"""Every kernel, in the order in which they are offered a tensor."""

from __future__ import annotations

from torchkiln.lowering.kernels.attention import FusedAttention
from torchkiln.lowering.kernels.attention_gradients import FusedAttentionGradients
from torchkiln.lowering.kernels.bfloat16_gemm import Bfloat16Gemm
from torchkiln.lowering.kernels.bottleneck import Bottleneck
from torchkiln.lowering.kernels.decode_attention import DecodeAttention
from torchkiln.lowering.kernels.depthwise import Depthwise
from torchkiln.lowering.kernels.gemm import Gemm
from torchkiln.lowering.kernels.integer_depthwise import IntegerDepthwise
from torchkiln.lowering.kernels.integer_gemm import IntegerGemm
from torchkiln.lowering.kernels.interface import JoinedKernel, MatchedKernel
from torchkiln.lowering.kernels.matrix_vector import MatrixVector
from torchkiln.lowering.kernels.rounded_gemm import RoundedGemm
from torchkiln.lowering.kernels.weight_only_gemm import WeightOnlyGemm
from torchkiln.lowering.kernels.winograd import Winograd

KERNELS: list[type[MatchedKernel]] = [
    DecodeAttention,
    FusedAttention,
    FusedAttentionGradients,
    RoundedGemm,
    IntegerDepthwise,
    IntegerGemm,
    Depthwise,
    WeightOnlyGemm,
    Bfloat16Gemm,
    Winograd,
    MatrixVector,
    Gemm,
]
JOINED_KERNELS: list[type[JoinedKernel]] = [Bottleneck]
