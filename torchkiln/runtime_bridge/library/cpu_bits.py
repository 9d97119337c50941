"""Where c/kiln_cpu.c finds each feature that a target may need."""

from __future__ import annotations

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.features import CHECKED
from torchkiln.runtime_bridge.metadata import Target


def _words(*words: str) -> dict[str, tuple[int, int]]:
    entries = ((number, entry.split(":")) for number, word in enumerate(words) for entry in word.split())
    return {name: (number, int(bit)) for number, (name, bit) in entries}


_BITS = {
    "x86_64": _words(  # registers of CPUID, in the order of that file
        "sse3:0 pclmul:1 ssse3:9 fma:12 sse4.1:19 sse4.2:20 movbe:22 popcnt:23 avx:28 f16c:29",
        "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 avx512ifma:21 avx512cd:28 avx512bw:30 avx512vl:31",
        "avx512vbmi:1 avx512vbmi2:6 gfni:8 vpclmulqdq:10 avx512vnni:11 avx512bitalg:12 avx512vpopcntdq:14",
        "avx512fp16:23",
        "avxvnni:4 avx512bf16:5",
        "lzcnt:5 sse4a:6 xop:11 fma4:16 tbm:21",
    ),
    "aarch64": _words(  # Linux's AT_HWCAP and AT_HWCAP2
        "neon:1 lse:8 fullfp16:10 rdm:12 complxnum:14 sha3:17 dotprod:20 sve:22 fp16fml:23",
        "sve2:1 i8mm:13 bf16:14 sme:23 sme2:37",
    ),
    "riscv64": _words("a:0 c:2 d:3 f:5 m:12 v:21"),
}
_SAVED_REGISTERS = {"avx": (6, 2), "avx512f": (6, 7)}  # of XCR0: the system must support them too


def needed_bits(target: Target) -> list[tuple[int, int, str]]:
    """The word, the bit and the name of each feature, sorted."""
    if target.architecture not in _BITS:
        raise ArgumentError(f"target {target.name!r}: a library is for {', '.join(_BITS)}, not {target.architecture}")
    bits, needed = _BITS[target.architecture], CHECKED[target.architecture].keys() & set(target.features)
    if unknown := sorted(needed - bits.keys()):
        raise ArgumentError(f"target {target.name!r}: a library cannot check a CPU for {', '.join(unknown)}")
    return sorted((*table[name], name) for table in (bits, _SAVED_REGISTERS) for name in needed & table.keys())
