"""The innermost loops of the main kernels, as compiled for each row of CPUs, and llvm-mca's estimate for Arm's.

python -m benchmarks.inner_loops [--mca llvm-mca-19]
"""

from __future__ import annotations

import argparse
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks import report
from conformance import quantized_cases as cases
from torchkiln import aot

# A target for each row of `CPUS`.
TARGETS = {
    "AVX-512 VNNI BF16": "x86_64:znver4",
    "AVX-512 VNNI": "x86_64:icelake-server",
    "AVX-512 BF16": "x86_64:cooperlake:-avx512vnni",
    "AVX-512": "x86_64:skylake-avx512",
    "AVX-512F": "x86_64:skylake-avx512:-avx512bw",
    "AVX-VNNI": "x86_64:alderlake",
    "AVX2": "x86_64:znver3",
    "NEON I8MM BF16": "aarch64:neoverse-v1",
    "NEON I8MM": "aarch64:neoverse-v1:-bf16",
    "NEON dot BF16": "aarch64:neoverse-v1:-i8mm",
    "NEON dot": "aarch64:neoverse-n1",
    "NEON BF16": "aarch64:generic:+bf16",
    "NEON": "aarch64",
}
_ROWS, _COLUMNS, _DEPTH = 120, 192, 512
_FLOAT = r"vfmadd\d+ps|fmla"
_BYTES = r"vpmaddubsw|vpdpbusd|sdot|smmla|usmmla"


class Layer(NamedTuple):
    export: Callable[[], aot.ExportOutput]
    multiplies: str  # a pattern for the instructions that do its arithmetic
    precision: str = "f32"


def _floats() -> aot.ExportOutput:
    return aot.export(torch.nn.Linear(_DEPTH, _COLUMNS), torch.randn(_ROWS, _DEPTH), verify=False)


def _integers() -> aot.ExportOutput:
    layer = cases.Layer(F.linear, cases.codes(_COLUMNS, _DEPTH, limit=31), 3)
    return aot.export(layer, cases.codes(_ROWS, _DEPTH, dtype=torch.uint8), verify=False)


def _four_bits() -> aot.ExportOutput:
    layer = cases.Narrow(_COLUMNS, _DEPTH, 0, 16, 32, torch.float16)
    return cases.export_rounding(layer, torch.randn(_ROWS, _DEPTH), verify=False)


def _attention() -> aot.ExportOutput:
    return aot.export(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v), *torch.randn(3, 2, 256, 64), verify=False
    )


LAYERS = {
    "f32": Layer(_floats, _FLOAT),
    "attention": Layer(_attention, _FLOAT),
    "int8": Layer(_integers, _BYTES),
    "4 bits": Layer(_four_bits, _BYTES),
    "bf16": Layer(_floats, "vdpbf16ps|bfdot|bfmmla", "bf16"),
}


class Loop(NamedTuple):
    instructions: list[str]
    multiplies: int


@functools.cache
def _exported(name: str) -> aot.ExportOutput:
    return LAYERS[name].export()


def _innermost_loops(assembly: str) -> list[list[str]]:
    """The blocks that end with a jump to their own label."""
    loops = []
    for label, block in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly, re.M | re.S):
        lines = [line.strip() for line in block.splitlines() if re.match(r"\t[a-z{]", line)]
        jumps = [number for number, line in enumerate(lines) if ".LBB" in line]
        if jumps and lines[jumps[0]].endswith(label):
            loops.append(lines[: jumps[0] + 1])
    return loops


def inner_loop(name: str, row: str) -> Loop | None:
    """The loop with the most multiplies, or of those the shortest. None if the CPU has no instruction for them."""
    layer, exported = LAYERS[name], _exported(name)
    with tempfile.TemporaryDirectory() as folder:
        exported.session.set_flags(f"--iree-hal-dump-executable-intermediates-to={folder}")
        exported.compile(target=TARGETS[row], precision=layer.precision)
        found = [loop for path in Path(folder).glob("*.s") for loop in _innermost_loops(path.read_text())]
    pattern = re.compile(rf"({{vex}}\s+)?({layer.multiplies})\s")
    loops = [Loop(lines, sum(bool(pattern.match(line)) for line in lines)) for lines in found]
    best = max(loops, key=lambda loop: (loop.multiplies, -len(loop.instructions)), default=None)
    return best if best and best.multiplies else None


def _cycles_on_neoverse_v1(instructions: list[str], mca: str) -> float:
    """Of one turn, with every load in the first cache."""
    turns, body = 200, "\n".join(line for line in instructions if ".LBB" not in line)
    # llvm-mca makes a pointer's increment wait for the value that is stored through it. The CPU does not.
    body = re.sub(r"\[(x\d+)\], #(\d+)", r"[\1]\nadd \1, \1, #\2", body)
    command = [mca, "-mtriple=aarch64", "-mcpu=neoverse-v1", f"-iterations={turns}"]
    done = subprocess.run(command, input=body, capture_output=True, text=True, check=True)
    return int(re.findall(r"Total Cycles:\s+(\d+)", done.stdout)[0]) / turns


def _fastest_cycles(instruction: str, mca: str) -> float:
    """For each of many copies that do not wait for one another."""
    alike = re.sub(r"v\d+", "v31", instruction)
    copies = [alike.replace("v31", f"v{number}", 1) for number in range(24)]
    return _cycles_on_neoverse_v1(copies, mca) / len(copies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="LLVM 17 or later has a model of the Neoverse V1")
    mca, rows = parser.parse_args().mca, []
    for row in ("NEON I8MM BF16", "NEON dot BF16"):
        for name, layer in LAYERS.items():
            loop = inner_loop(name, row)
            assert loop
            multiply = next(line for line in loop.instructions if re.match(layer.multiplies, line))
            cycles = _cycles_on_neoverse_v1(loop.instructions, mca)
            share = loop.multiplies * _fastest_cycles(multiply, mca) / cycles
            counts = f"{loop.multiplies} of {len(loop.instructions)}"
            rows.append([row, name, multiply.split()[0], counts, f"{cycles:.1f}", f"{share:.0%}"])
    print(report.table(["Row", "kernel", "instruction", "in the loop", "cycles", "of its peak"], rows))


if __name__ == "__main__":
    main()
