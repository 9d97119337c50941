"""Compiles our own kernels apart from the host code: on all cores while IREE plans the memory, or not at all if cached.

IREE would write each buffer's offset into the kernel that uses it, so a kernel's code would depend on the whole model.
Instead it gets a stub for each kernel, which works out the addresses and calls the real one. That comes from an object
file, and depends only on its own text.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from iree.compiler import ir, version

from torchkiln.runtime_bridge.compiling import elf, invocations, kernel_cache, stubs
from torchkiln.runtime_bridge.compiling.kernel_cache import Group
from torchkiln.runtime_bridge.compiling.ops import children, name_of
from torchkiln.runtime_bridge.compiling.settings import Settings, announce

_WORTH_A_PROCESS = 150_000  # characters of kernels, which take LLVM about as long as a process and its object cost
_ONLY_FOR_LINKING = re.compile(
    r"--iree-(llvmcpu-(link-embedded|link-static|static-library)|hal-executable-debug|stream-)"
)
_LINKING_IN_A_TARGET = re.compile(r'(link_embedded|link_static|static_library_output) = ("[^"]*"|\w+), ')
_TO_SOURCES = "strip-debuginfo, iree-stream-pack-dispatch-operands, iree-hal-materialize-interfaces"
_LOCAL_MEMORY = "workgroup_local_memory"


@dataclass(frozen=True)
class _Kernel:
    executable: Any
    name: str
    key: str
    size: int


def _kernels(module: Any, flags: Sequence[str]) -> Iterator[_Kernel]:
    """A key covers the kernel's text without its name and locations, and all that turns the text into machine code."""
    common = hashlib.sha256(repr((version.VERSION, version.REVISIONS, flags)).encode())
    for file in (__file__, invocations.__file__):
        common.update(Path(file).read_bytes())
    for executable in children(module, "stream.executable"):
        (function,) = children(executable, "builtin.module", "func.func")
        text = function.get_asm(binary=True, use_local_scope=True, assume_verified=True)
        digest, name = common.copy(), name_of(function)
        digest.update(text.replace(name.encode(), b"", 1))
        yield _Kernel(executable, name, digest.hexdigest(), len(text))


def _shares(kernels: Sequence[_Kernel], cores: int) -> list[list[_Kernel]]:
    count = min(cores, len(kernels), 1 + sum(kernel.size for kernel in kernels) // _WORTH_A_PROCESS)
    shares: list[list[_Kernel]] = [[] for _ in range(count)]
    for kernel in sorted(kernels, key=lambda kernel: -kernel.size):
        min(shares, key=lambda share: sum(each.size for each in share)).append(kernel)
    return shares


def _compile(session: Any, kernels: Sequence[_Kernel], output: Path) -> Group:
    module = ir.Operation.create("builtin.module", regions=1, loc=ir.Location.unknown(), ip=False)
    body = module.regions[0].blocks.append()
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    invocation.import_module(module)
    invocations.run_phases(invocation, module, "start", "preprocessing")  # which gives the empty module its target
    for kernel in kernels:
        kernel.executable.attributes["sym_visibility"] = ir.StringAttr.get("public")  # as nothing dispatches it here
        body.append(kernel.executable)
    invocations.run_passes(invocation, _TO_SOURCES)
    invocations.lower_our_kernels(invocation)
    invocations.run_passes(invocation, invocations.LINK)
    (variant,) = children(module, "hal.executable", "hal.executable.variant")
    local_sizes = {
        name_of(export): export.attributes[_LOCAL_MEMORY].value if _LOCAL_MEMORY in export.attributes else 0
        for export in children(variant, "hal.executable.export")
    }
    as_object = f"link_embedded = false, link_static = true, static_library_output = {ir.StringAttr.get(str(output))}"
    target = _LINKING_IN_A_TARGET.sub("", str(variant.attributes["target"]))
    variant.attributes["target"] = ir.Attribute.parse(target.replace("{", f"{{{as_object}, ", 1))
    invocations.run_phases(invocation, module, "executable-targets", "hal")
    return Group(output.read_bytes(), {kernel.key: (kernel.name, local_sizes[kernel.name]) for kernel in kernels})


def _work(session: Any, kernels: Sequence[_Kernel], settings: Settings, lifeline: int, answer: int) -> NoReturn:
    """The life of a forked process. It ends early when `lifeline` closes, as it does when its parent is killed."""
    try:
        threading.Thread(target=lambda: os.read(lifeline, 1) or os._exit(1), daemon=True).start()
        with tempfile.TemporaryDirectory() as folder:
            group = _compile(session, kernels, Path(folder, "kernels.o"))
        if settings.kernel_cache:
            kernel_cache.store(settings.kernel_cache, group)
        with open(answer, "wb") as pipe:
            pipe.write(group.to_bytes())
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class SeparateKernels:
    @classmethod
    def start(cls, session: Any, module: Any, settings: Settings, flags: Sequence[str]) -> SeparateKernels | None:
        """Leaves stubs in the module, unless its kernels are so few that IREE is quicker with them in place."""
        kernels = list(_kernels(module, [flag for flag in flags if not _ONLY_FOR_LINKING.match(flag)]))
        if sum(kernel.size for kernel in kernels) < _WORTH_A_PROCESS or not hasattr(os, "fork"):
            return None
        with module.context:
            return cls(session, module, settings, kernels)

    def __init__(self, session: Any, module: Any, settings: Settings, kernels: Sequence[_Kernel]) -> None:
        self._module, self._keys = module, {kernel.name: kernel.key for kernel in kernels}
        distinct = {kernel.key: kernel for kernel in kernels}
        self._groups = list(kernel_cache.find(settings.kernel_cache, distinct)) if settings.kernel_cache else []
        cached = {key for group in self._groups for key in group.kernels}
        self._processes: list[tuple[int, int]] = []
        lifeline, held_open = os.pipe()
        for share in _shares([kernel for key, kernel in distinct.items() if key not in cached], settings.cores):
            reading, writing = os.pipe()
            if not (process := os.fork()):
                os.close(held_open)
                _work(session, share, settings, lifeline, writing)
            os.close(writing)
            self._processes.append((process, reading))
        for number, kernel in enumerate(kernels):
            stubs.replace_body(kernel.executable, number)

    def _wait(self) -> None:
        announce("wait for the kernels' machine code" if self._processes else "take all kernels from the cache")
        for process, reading in self._processes:
            with open(reading, "rb") as pipe:
                answer = pipe.read()
            status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
            if status < 0:  # A crash there is reported as one here.
                os.kill(os.getpid(), -status)
            if status:
                os._exit(1)
            self._groups.append(Group.from_bytes(answer))

    def lower_stubs(self, invocation: Any) -> None:
        """Takes the module from IREE's phase "executable-sources" to "executable-targets"."""
        stubs.fill_in(self._module)
        invocations.lower_our_kernels(invocation)

    def objects(self, prefix: str = "torchkiln") -> list[bytes]:
        """Makes the stubs call symbols that start with `prefix`, and returns the objects that define them."""
        self._wait()
        homes = {key: group for group in self._groups for key in group.kernels}
        exports: dict[Group, dict[str, str]] = {}
        with self._module.context:
            for variant in children(self._module, "hal.executable", "hal.executable.variant"):
                (export,) = children(variant, "hal.executable.export")
                key, symbol = self._keys[name_of(export)], f"{prefix}.{name_of(export)}"
                exports.setdefault(homes[key], {})[symbol], local_size = homes[key].kernels[key]
                if local_size:
                    export.attributes[_LOCAL_MEMORY] = ir.IntegerAttr.get(ir.IndexType.get(), local_size)
                stubs.call(variant, symbol)
        return [elf.with_exports(group.elf, names) for group, names in exports.items()]

    def attach_objects(self) -> None:
        """Has IREE link the objects with the stubs."""
        parts = [
            f'#hal.executable.object<{{path = "kernels.o", data = dense<"0x{data.hex()}"> : vector<{len(data)}xi8>}}>'
            for data in self.objects()
        ]
        objects = ir.Attribute.parse(f"[{', '.join(parts)}]", self._module.context)
        for variant in children(self._module, "hal.executable", "hal.executable.variant"):
            variant.attributes["objects"] = objects  # on each, as IREE drops those that nothing dispatches
