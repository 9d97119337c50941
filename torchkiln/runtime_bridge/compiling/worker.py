"""The compiler's process. `python worker.py MODULE ARGUMENT...` calls `main(settings, *arguments)` of MODULE.

Without arguments, it imports the compiler once and stays. Each request on its standard input is a line of JSON, a
line for each batch of kernels, and a blank line once the module is written. It forks a process that does the work,
and prints how that has ended. All leave when the input closes.
"""

from __future__ import annotations

import glob
import importlib
import json
import os
import queue
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NoReturn


def _work(main: Callable[..., None], request: dict[str, Any]) -> NoReturn:
    from torchkiln.runtime_bridge.compiling.settings import Settings

    try:
        os.chdir(request.pop("directory", "."))
        os.environ.update(request.pop("environment", {}))
        arguments = request.pop("arguments")
        main(Settings(**request), *arguments)
        os._exit(0)  # freeing the IR would only take time
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _batches(requests: BinaryIO) -> Iterator[bytes]:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        for line in iter(requests.readline, b""):
            lines.put(line)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return iter(lines.get, b"\n")


def _serve(main: Callable[..., None]) -> None:
    from torchkiln.runtime_bridge.compiling.settings import ENDED, IDLE_SECONDS

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the user's process, which then ends this one.
    with open(0, "rb", buffering=0) as requests:  # A buffer here would take lines that are for the forked process.
        if not hasattr(os, "fork"):
            _work(main, json.loads(requests.readline()) | {"batches": _batches(requests)})
        signal.alarm(IDLE_SECONDS)
        while request := requests.readline():
            signal.alarm(0)
            if not (process := os.fork()):
                _work(main, json.loads(request) | {"batches": _batches(requests)})
            status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
            print(f"\n{ENDED}{status}", flush=True)
            if status:  # Some lines of its request may still come.
                return
            signal.alarm(IDLE_SECONDS)


if __name__ == "__main__":
    # The package's own __init__ would import NumPy and IREE's runtime, which takes longer than a small compile.
    package = sys.modules["torchkiln"] = types.ModuleType("torchkiln")
    package.__path__ = [os.path.abspath(os.path.join(__file__, "..", "..", ".."))]
    program = importlib.import_module(sys.argv[1])
    # Otherwise each forked process would import Python classes for the dialects that it meets, and use none of them.
    importlib.import_module("iree.compiler.dialects._ods_common")._cext.globals.dialect_search_modules = []
    if sys.argv[2:]:
        from torchkiln.runtime_bridge.compiling.settings import batch_file

        _work(program.main, {"arguments": sys.argv[2:], "batches": glob.glob(batch_file("*"))})
    _serve(program.main)
    os._exit(0)
