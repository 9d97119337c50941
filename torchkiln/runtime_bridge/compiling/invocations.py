"""Driving IREE's compiler within its process. A step that fails has printed why, and ends the process."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from typing import Any

from iree.compiler import api
from iree.compiler.api import ctypes_dl

LINK = "iree-hal-prune-executables, iree-llvmcpu-link-executables{target=llvm-cpu}"  # all executables into one
TO_SOURCES = "iree-hal-materialize-interfaces"

# IREE's code generator runs some sixty passes on each kernel, of which code in the vector dialect needs these few.
_TO_LLVM = """
hal.executable(hal.executable.variant(
  iree-codegen-create-dispatch-config,
  builtin.module(
    iree-codegen-reconcile-translation-info,
    func.func(
      iree-util-drop-compiler-hints,
      canonicalize,
      cse,
      iree-codegen-erase-hal-descriptor-type-from-memref,
      iree-llvmcpu-assign-workgroup-local-memory,
      iree-llvmcpu-check-ir-before-llvm-conversion,
      convert-scf-to-cf
    ),
    iree-convert-to-llvm,
    reconcile-unrealized-casts,
    iree-llvmcpu-synchronize-symbol-visibility,
    llvm.func(iree-codegen-add-fast-math-flags)
  ),
  iree-codegen-propagate-dispatch-config
))
"""


def run_phases(invocation: Any, module: Any, first: str, last: str) -> None:
    # IREE's C API has these calls, and its Python wrapper lacks them.
    library: Any = ctypes_dl._dylib
    handle = ctypes.c_void_p(invocation._inv_p)
    library.ireeCompilerInvocationSetCompileFromPhase(handle, first.encode())
    library.ireeCompilerInvocationSetCompileToPhase(handle, last.encode())
    # Verifying every kernel after every pass would take half of the time. Once after them is enough.
    library.ireeCompilerInvocationSetVerifyIR(handle, ctypes.c_bool(False))
    if not invocation.execute() or not module.verify():
        os._exit(1)


def run_passes(invocation: Any, pipeline: str) -> None:
    if not invocation.execute_text_pass_pipeline(" ".join(pipeline.split())):
        os._exit(1)


def lower_our_kernels(invocation: Any) -> None:
    """Takes the module from IREE's phase "executable-sources" to "executable-targets"."""
    run_passes(invocation, _TO_LLVM)


def parse(invocation: Any, path: str) -> None:
    """The parser copies the weights, so the pages that it has read are dropped as it goes."""
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    # The Python wrapper of this call takes only bytes.
    handle, view = ctypes.c_void_p(), (ctypes.c_char * len(data)).from_buffer(data)
    session = invocation.session
    ctypes_dl._dylib.ireeCompilerSourceWrapBuffer(
        session._session_p, b"input", view, len(data), False, ctypes.byref(handle)
    )
    source = api.Source(session, handle, view)
    parsed = threading.Event()

    def drop_pages() -> None:
        while not parsed.wait(0.02):
            data.madvise(mmap.MADV_DONTNEED)
        data.madvise(mmap.MADV_DONTNEED)

    dropping = threading.Thread(target=drop_pages if hasattr(data, "madvise") else None, daemon=True)
    dropping.start()
    if not invocation.parse_source(source):
        os._exit(1)
    parsed.set()
    dropping.join()
