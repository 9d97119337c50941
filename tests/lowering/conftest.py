import dataclasses

import pytest

from torchkiln import lowering
from torchkiln.common.cpus import cpu_for
from torchkiln.runtime_bridge.cpu import host_architecture

FAMILIES = {"avx2": ("x86_64", {"avx2", "fma"}), "avx512": ("x86_64", {"avx512f"}), "neon": ("aarch64", set())}


@pytest.fixture(params=FAMILIES)
def family(request, monkeypatch):
    """Generates a family's kernels for this CPU: LLVM splits or joins the vectors."""
    architecture, features = FAMILIES[request.param]
    cpu = dataclasses.replace(
        cpu_for(architecture, frozenset(features)), architecture=host_architecture(), small_byte_dot=None
    )
    monkeypatch.setattr(lowering, "cpu_for", lambda *_: cpu)
    return request.param
