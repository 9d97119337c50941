"""The CPU features that compiled code may use, by LLVM's names. Those that `load` cannot check are turned off."""

from __future__ import annotations

import re
from collections.abc import Iterable


def _table(text: str) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Each entry is LLVM's name, then `=` and Linux's if that differs, then `:` and the features that it needs."""
    table = {}
    for entry in text.split():
        names, _, needs = entry.partition(":")
        name, _, flag = names.partition("=")
        table[name] = flag or name, tuple(filter(None, needs.split(",")))
    return table


CHECKED = {
    "x86_64": _table("""
        sse3=pni ssse3:sse3 sse4.1=sse4_1:ssse3 sse4.2=sse4_2:sse4.1 sse4a:sse3 popcnt movbe lzcnt=abm bmi=bmi1 bmi2 tbm
        pclmul=pclmulqdq gfni avx:sse4.2 avx2:avx fma:avx f16c:avx fma4:avx,sse4a xop:fma4 vpclmulqdq:avx,pclmul
        avxvnni=avx_vnni:avx2 avx512f:avx2,fma,f16c avx512cd:avx512f avx512vl:avx512f avx512dq:avx512f avx512bw:avx512f
        avx512ifma:avx512f avx512vbmi:avx512bw avx512vnni=avx512_vnni:avx512f avx512vbmi2=avx512_vbmi2:avx512bw
        avx512bitalg=avx512_bitalg:avx512bw avx512vpopcntdq=avx512_vpopcntdq:avx512f avx512bf16=avx512_bf16:avx512bw
        avx512fp16=avx512_fp16:avx512bw
    """),
    "aarch64": _table("""
        neon=asimd dotprod=asimddp:neon fullfp16=asimdhp fp16fml=asimdfhm:fullfp16,neon rdm=asimdrdm:neon
        complxnum=fcma:neon lse=atomics i8mm:neon bf16:neon sha3:neon sve:fullfp16 sve2:sve sme:bf16,fullfp16 sme2:sme
    """),
    "riscv64": _table("m a f d:f c v:d zba zbb zbs zfhmin:f zfh:zfhmin zvfhmin:v zvfh:zvfhmin,zfhmin"),
}

# Every CPU of the architecture has these, or LLVM uses them only for intrinsics and system code that we never emit,
# or they are parts of a checked feature. They may stay on, and artifacts of earlier releases list them.
_HARMLESS = {
    "x86_64": r"""
        64bit cmov cx8 cx16 fxsr mmx x87 sse sse2 sahf crc32 evex512 adx aes vaes sha sha512 sm3 sm4 kl widekl amx-.*
        avx512vp2intersect cldemote clflushopt clwb clzero cmpccxadd enqcmd fsgsbase hreset invpcid lwp movdir64b
        movdiri mwaitx pconfig pku prefetchi prfchw ptwrite rdpid rdpru rdrnd rdseed rtm serialize sgx shstk tsxldtrk
        uintr usermsr waitpkg wbnoinvd xsave.*
    """,
    "aarch64": r"""
        v[89](\.\d)?a fp-armv8 reserve-x18 aes sha2 sm4 crc brbe bti ccdp ccidx ccpp chk clrbhb dit ete flagm fpac
        jsconv ls64 mec mte pauth perfmon predres rand ras rcpc rme sb spe spe-eef specres2 ssbs trbe wfxt
    """,
    "riscv64": r"i zicsr zifencei zicntr zihpm zmmul zaamo zalrsc zca zcd zve(32|64)[xfd] zvl(32|64|128)b s[sv].*",
}


# iree-cpuinfo does not report the features on the right. Every CPU with the one on the left has them; "" is any CPU.
_COMPANIONS = {
    "x86_64": {"sse4.2": "popcnt", "avx2": "bmi bmi2 lzcnt movbe pclmul"},
    "aarch64": {"": "neon", "dotprod": "rdm lse"},
}


def with_companions(architecture: str, reported: Iterable[str]) -> set[str]:
    """The reported features, those that they need, and those that always come with them."""
    features, companions = {"", *reported}, _COMPANIONS.get(architecture, {})
    features.update(*(companions[name].split() for name in features & companions.keys()))
    return switched(architecture, (f"+{name}" for name in features if name))


def unchecked(architecture: str, features: Iterable[str]) -> set[str]:
    """Those whose instructions the code might hold, and of which we cannot tell whether a CPU has them."""
    if architecture not in CHECKED:
        return set()
    harmless = re.compile("|".join(_HARMLESS[architecture].split()))
    return {name for name in features if name not in CHECKED[architecture] and not harmless.fullmatch(name)}


def switched(architecture: str, switches: Iterable[str]) -> set[str]:
    """What is on after each "+name" and "-name" in turn. One brings what it needs, and takes along what needs it."""
    table = CHECKED.get(architecture, {})

    def with_needs(name: str) -> set[str]:
        return {name}.union(*map(with_needs, table[name][1] if name in table else ()))

    features: set[str] = set()
    for switch in switches:
        if switch.startswith("-"):
            features = {name for name in features if switch[1:] not in with_needs(name)}
        else:
            features |= with_needs(switch[1:])
    return features
