"""A change that is timed on one CPU must not lengthen another's inner loops unnoticed."""

import pytest

from benchmarks.inner_loops import TARGETS, inner_loop
from torchkiln.common.cpus import CPUS

# For each row and kernel: the multiplies in its innermost loop, and all the instructions there, spills included.
COUNTS = {
    "AVX-512 VNNI BF16": {
        "f32": (48, 76),
        "attention": (64, 107),
        "int8": (48, 78),
        "4 bits": (16, 42),
        "bf16": (48, 76),
    },
    "AVX-512 VNNI": {"f32": (48, 76), "attention": (64, 107), "int8": (48, 78), "4 bits": (16, 42)},
    "AVX-512 BF16": {"f32": (48, 76), "attention": (64, 107), "int8": (72, 226), "4 bits": (16, 58), "bf16": (48, 76)},
    "AVX-512": {"f32": (48, 76), "attention": (64, 107), "int8": (72, 226), "4 bits": (16, 58)},
    "AVX-512F": {"f32": (48, 76), "attention": (64, 107)},
    "AVX-VNNI": {"f32": (48, 88), "attention": (48, 83), "int8": (48, 88), "4 bits": (64, 197)},
    "AVX2": {"f32": (48, 88), "attention": (48, 83), "int8": (64, 232), "4 bits": (64, 254)},
    "NEON I8MM BF16": {"f32": (40, 64), "attention": (64, 84), "int8": (48, 83), "4 bits": (16, 61), "bf16": (48, 83)},
    "NEON I8MM": {"f32": (40, 64), "attention": (64, 84), "int8": (48, 83), "4 bits": (16, 61)},
    "NEON dot BF16": {"f32": (40, 64), "attention": (64, 84), "int8": (80, 111), "4 bits": (16, 38), "bf16": (80, 122)},
    "NEON dot": {"f32": (40, 64), "attention": (64, 84), "int8": (80, 107), "4 bits": (16, 38)},
    "NEON BF16": {"f32": (40, 64), "attention": (64, 84), "bf16": (80, 122)},
    "NEON": {"f32": (40, 64), "attention": (64, 84)},
}
QUICK = {("AVX2", "4 bits"), ("AVX2", "attention"), ("AVX-512 VNNI", "f32"), ("AVX-512 VNNI", "int8")}
QUICK |= {("NEON I8MM BF16", "int8"), ("NEON dot", "4 bits")}
SLACK = 3  # instructions for addresses, which LLVM chooses a little differently when the code around the loop changes


def test_every_row_has_its_counts():
    assert list(COUNTS) == list(TARGETS) == [cpu.name for cpu in CPUS]


@pytest.mark.parametrize(
    ("row", "kernel"),
    [
        pytest.param(row, kernel, marks=() if (row, kernel) in QUICK else pytest.mark.long)
        for row, kernels in COUNTS.items()
        for kernel in kernels
    ],
)
def test_inner_loops_are_as_short_as_recorded(row, kernel):
    loop, (multiplies, instructions) = inner_loop(kernel, row), COUNTS[row][kernel]
    assert loop.multiplies == multiplies
    assert len(loop.instructions) <= instructions + SLACK
