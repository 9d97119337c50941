"""Compiles our own kernels apart from the host code, in batches that arrive while the model is still being lowered.

The host code has a stub for each kernel, which calls the real one in an object file. A kernel's machine code depends
only on its own text, so it may come from the cache.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import threading
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from iree.compiler import ir, version

from torchkiln.runtime_bridge.compiling import elf, invocations, kernel_cache, stubs
from torchkiln.runtime_bridge.compiling.kernel_cache import Group
from torchkiln.runtime_bridge.compiling.ops import children, name_of
from torchkiln.runtime_bridge.compiling.settings import Settings, announce, batch_file

_NUMBER_BYTES = 4
_ONLY_FOR_LINKING = re.compile(
    r"--iree-(llvmcpu-(link-embedded|link-static|static-library)|hal-executable-debug|stream-)"
)
_LINKING_IN_A_TARGET = re.compile(r'(link_embedded|link_static|static_library_output) = ("[^"]*"|\w+), ')
_LOCAL_MEMORY = "workgroup_local_memory"


@dataclass(frozen=True)
class _Batch:
    keys: dict[str, str]  # by the kernels' names
    groups: list[Group]
    was_cached: bool


def _common_key(flags: Sequence[str]) -> bytes:
    """Covers all that turns a kernel's text into machine code."""
    flags = [flag for flag in flags if not _ONLY_FOR_LINKING.match(flag)]
    sources = (Path(file).read_bytes() for file in (__file__, invocations.__file__))
    return hashlib.sha256(repr((version.VERSION, version.REVISIONS, flags, *sources)).encode()).digest()


def _key(executable: Any, common: bytes) -> str:
    (function,) = children(executable, "builtin.module", "func.func")
    text = function.get_asm(binary=True, use_local_scope=True, assume_verified=True)
    return hashlib.sha256(common + text.replace(name_of(function).encode(), b"", 1)).hexdigest()


def _compile(session: Any, kernels: Mapping[str, Any], output: Path) -> Group:
    """`kernels` are executables, by their keys."""
    names = {key: name_of(executable) for key, executable in kernels.items()}
    module = ir.Operation.create("builtin.module", regions=1, loc=ir.Location.unknown(), ip=False)
    body = module.regions[0].blocks.append()
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    invocation.import_module(module)
    invocations.run_phases(invocation, module, "start", "preprocessing")  # which gives the empty module its target
    for executable in kernels.values():
        executable.attributes["sym_visibility"] = ir.StringAttr.get("public")  # as nothing dispatches it here
        body.append(executable)
    invocations.run_passes(invocation, invocations.TO_SOURCES)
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
    return Group(output.read_bytes(), {key: (name, local_sizes[name]) for key, name in names.items()})


class SeparateKernels:
    """Forked processes take the batches from a queue, on all cores but one. This one joins them when it has to wait."""

    def __init__(self, session: Any, settings: Settings, flags: Sequence[str]) -> None:
        """Returns when the last batch has arrived."""
        self._session, self._cache, self._common = session, settings.kernel_cache, _common_key(flags)
        self._folder, self._processes, self.count = Path(settings.folder), list[int](), 0
        self._queue, filling = os.pipe()
        lifeline, held_open = os.pipe()
        for self.count, _ in enumerate(settings.batches, 1):
            os.write(filling, (self.count - 1).to_bytes(_NUMBER_BYTES))
            if hasattr(os, "fork") and len(self._processes) < settings.cores - 1:
                if not (process := os.fork()):
                    os.close(filling)
                    os.close(held_open)
                    self._live(lifeline)
                self._processes.append(process)
        os.close(filling)

    def _live(self, lifeline: int) -> NoReturn:
        """The life of a forked process. It ends early when `lifeline` closes, as it does when its parent is killed."""
        try:
            threading.Thread(target=lambda: os.read(lifeline, 1) or os._exit(1), daemon=True).start()
            self._work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _work(self) -> None:
        while number := os.read(self._queue, _NUMBER_BYTES):
            path = self._folder / batch_file(int.from_bytes(number))
            with self._session.context:
                self._outcome_of(path).write_bytes(pickle.dumps(self._machine_code(path)))

    def _outcome_of(self, batch: Path) -> Path:
        return batch.with_suffix(".outcome")

    def _machine_code(self, path: Path) -> _Batch:
        module = ir.Module.parse(path.read_bytes())
        keyed = [(_key(each, self._common), each) for each in children(module.operation, "stream.executable")]
        keys = {name_of(executable): key for key, executable in keyed}
        groups = list(kernel_cache.find(self._cache, keys.values())) if self._cache else []
        if missing := {key: each for key, each in keyed if not any(key in group.kernels for group in groups)}:
            groups.append(_compile(self._session, missing, path.with_suffix(".o")))
            if self._cache:
                kernel_cache.store(self._cache, groups[-1])
        return _Batch(keys, groups, was_cached=not missing)

    def _wait(self) -> list[_Batch]:
        announce("machine code")
        self._work()
        for process in self._processes:
            status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
            if status < 0:  # A crash there is reported as one here.
                os.kill(os.getpid(), -status)
            if status:
                os._exit(1)
        outcomes = (self._outcome_of(self._folder / batch_file(number)) for number in range(self.count))
        batches = [pickle.loads(path.read_bytes()) for path in outcomes]
        announce("link cached kernels" if all(batch.was_cached for batch in batches) else "link")
        return batches

    def objects(self, module: Any, prefix: str = "torchkiln") -> list[bytes]:
        """Makes the stubs call symbols that start with `prefix`, and returns the objects that define them."""
        batches, exports = self._wait(), dict[bytes, dict[str, str]]()
        keys = {name: key for batch in batches for name, key in batch.keys.items()}
        homes = {key: group for batch in batches for group in batch.groups for key in group.kernels}
        with module.context:
            for variant in children(module, "hal.executable", "hal.executable.variant"):  # one, or none
                functions = {name_of(each): each for each in children(variant, "builtin.module", "llvm.func")}
                for export in children(variant, "hal.executable.export"):
                    key, symbol = keys[name_of(export)], f"{prefix}.{name_of(export)}"
                    exports.setdefault(homes[key].elf, {})[symbol], local_size = homes[key].kernels[key]
                    if local_size:
                        export.attributes[_LOCAL_MEMORY] = ir.IntegerAttr.get(ir.IndexType.get(), local_size)
                    stubs.call(functions[name_of(export)], symbol)
        return [elf.with_exports(code, names) for code, names in exports.items()]

    def attach_objects(self, module: Any) -> None:
        """Has IREE link the objects with the stubs."""
        parts = [
            f'#hal.executable.object<{{path = "kernels.o", data = dense<"0x{data.hex()}"> : vector<{len(data)}xi8>}}>'
            for data in self.objects(module)
        ]
        for variant in children(module, "hal.executable", "hal.executable.variant"):
            variant.attributes["objects"] = ir.Attribute.parse(f"[{', '.join(parts)}]", module.context)
