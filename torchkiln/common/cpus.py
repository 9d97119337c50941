"""What the kernels know about a CPU: one row for each kind. See docs/adding-a-kernel.md."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from enum import Enum, auto


class DotInstruction(Enum):
    """Adds a short dot product to each 32-bit lane. `lowering/targets/` says how each is written."""

    PLAIN_UNSIGNED = auto()  # no such instruction: uint8 by int8 in ordinary arithmetic
    PLAIN_SIGNED = auto()
    VPMADDWD = auto()
    VPMADDUBSW = auto()
    VPDPBUSD = auto()
    VDPBF16PS = auto()
    SDOT = auto()
    BFDOT = auto()


@dataclass(frozen=True)
class Costs:
    """What choices between kernels go by, in the time of one multiply-add. `make fit` measures them on a CPU."""

    byte_of_weights: float = 3.5  # from main memory
    transformed_value: float = 10  # on its way into or out of Winograd's products
    tiles: tuple[float, ...] = ()  # a multiply-add in each of the row's tiles; without them, their loads are counted


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str
    needs: frozenset[str]  # features, as LLVM names them
    lanes: int  # f32 values in a vector register
    registers: int  # vector ones
    tiles: tuple[tuple[int, int], ...]  # rows by vectors of accumulators that fit the registers, best first
    cache: int  # bytes of a core's own cache that a kernel may count on
    attention_queries: int  # that share one pass over the keys
    depthwise_run: int  # pixels whose sums fit the registers, beside a row of taps
    run_vectors: int  # vectors of columns whose run of 32 narrow weights fits the registers
    peak_chains: int  # independent multiply-adds that hide their latency
    byte_dot: DotInstruction  # exact for any bytes
    small_byte_dot: DotInstruction | None = None  # faster, but exact only if pairs of products fit an int16
    bfloat16_dot: DotInstruction | None = None
    byte_matrix: bool = False  # whether it has Arm's instructions for two rows by two columns, of bytes
    bfloat16_matrix: bool = False  # and of bf16
    costs: Costs = Costs()


@dataclass(frozen=True)
class DenormalSwitches:
    """LLVM's inline assembly that makes a thread keep denormal numbers, and flush them to zero again."""

    keep: str
    flush: str
    clobbered: str


# MXCSR can only be read into memory. These go past the 128 bytes below the stack that a function may be using.
_IN_MXCSR = "leaq -136(%rsp), %rsp; stmxcsr (%rsp); {}, (%rsp); ldmxcsr (%rsp); leaq 136(%rsp), %rsp"
_IN_FPCR = "mrs x9, fpcr\n{} x9, x9, #0x1000000\nmsr fpcr, x9"
DENORMAL_SWITCHES = {
    "x86_64": DenormalSwitches(
        _IN_MXCSR.format("andl $$~0x8040"), _IN_MXCSR.format("orl $$0x8040"), "~{flags},~{memory}"
    ),
    "aarch64": DenormalSwitches(_IN_FPCR.format("bic"), _IN_FPCR.format("orr"), "~{x9},~{memory}"),
}


def _with(base: Cpu, name: str, *features: str) -> Cpu:
    return replace(base, name=name, needs=base.needs | set(features))


_AVX2 = Cpu(
    name="AVX2",
    architecture="x86_64",
    needs=frozenset({"avx2", "fma"}),
    lanes=8,
    registers=16,
    tiles=((6, 2), (4, 3), (10, 1)),
    cache=512 << 10,
    attention_queries=16,
    depthwise_run=8,
    run_vectors=1,
    peak_chains=12,
    byte_dot=DotInstruction.VPMADDWD,
    small_byte_dot=DotInstruction.VPMADDUBSW,
)
_AVX512_F = Cpu(
    name="AVX-512F",
    architecture="x86_64",
    needs=frozenset({"avx512f"}),
    lanes=16,
    registers=32,
    tiles=((8, 3), (6, 4), (8, 2), (10, 1)),
    cache=1 << 20,
    attention_queries=32,
    depthwise_run=14,
    run_vectors=2,
    peak_chains=16,
    byte_dot=DotInstruction.PLAIN_UNSIGNED,
    costs=Costs(byte_of_weights=8),  # Xeons before bf16 multiply twice as fast as AVX2, and read memory no faster.
)
_NEON = Cpu(
    name="NEON",
    architecture="aarch64",
    needs=frozenset(),
    lanes=4,
    registers=32,
    tiles=((5, 4), (6, 3), (8, 2), (12, 1)),
    cache=512 << 10,
    attention_queries=16,
    depthwise_run=14,
    run_vectors=2,
    peak_chains=24,
    byte_dot=DotInstruction.PLAIN_SIGNED,
)
_AVX512 = replace(
    _with(_AVX512_F, "AVX-512", "avx512bw", "avx512vl"),
    byte_dot=DotInstruction.VPMADDWD,
    small_byte_dot=DotInstruction.VPMADDUBSW,
)
_VNNI = replace(_with(_AVX512, "AVX-512 VNNI", "avx512vnni"), byte_dot=DotInstruction.VPDPBUSD, small_byte_dot=None)
_NEON_DOT = replace(_with(_NEON, "NEON dot", "dotprod"), byte_dot=DotInstruction.SDOT)
_NEON_MATRIX = replace(_with(_NEON_DOT, "NEON I8MM", "i8mm"), byte_matrix=True)

# A target gets the first row whose features it has.
CPUS = [
    replace(_with(_VNNI, "AVX-512 VNNI BF16", "avx512bf16"), bfloat16_dot=DotInstruction.VDPBF16PS, costs=Costs()),
    _VNNI,
    replace(_with(_AVX512, "AVX-512 BF16", "avx512bf16"), bfloat16_dot=DotInstruction.VDPBF16PS),
    _AVX512,
    _AVX512_F,
    replace(_with(_AVX2, "AVX-VNNI", "avxvnni"), byte_dot=DotInstruction.VPDPBUSD, small_byte_dot=None),
    _AVX2,
    replace(_with(_NEON_MATRIX, "NEON I8MM BF16", "bf16"), bfloat16_dot=DotInstruction.BFDOT, bfloat16_matrix=True),
    _NEON_MATRIX,
    replace(_with(_NEON_DOT, "NEON dot BF16", "bf16"), bfloat16_dot=DotInstruction.BFDOT),
    _NEON_DOT,
    replace(_with(_NEON, "NEON BF16", "bf16"), bfloat16_dot=DotInstruction.BFDOT),
    _NEON,
]


def cpu_for(architecture: str, features: Set[str]) -> Cpu | None:
    """None for a target that gets the portable linalg."""
    return next((cpu for cpu in CPUS if cpu.architecture == architecture and cpu.needs <= features), None)
