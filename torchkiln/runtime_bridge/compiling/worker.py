"""The compiler's process. `python worker.py MODULE ARGUMENT...` calls `main(settings, *arguments)` of MODULE.

Without arguments, it imports the compiler once and stays. Each request on its standard input is a blank line and then
one of JSON. It forks a process that does the work, and prints how that has ended. All leave when the input closes.
"""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn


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


def _serve(main: Callable[..., None]) -> None:
    from torchkiln.runtime_bridge.compiling.settings import ENDED, IDLE_SECONDS

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the user's process, which then ends this one.
    while sys.stdin.readline():
        if not hasattr(os, "fork"):
            _work(main, json.loads(sys.stdin.readline()))
        signal.alarm(0)
        request = json.loads(sys.stdin.readline())
        if not (process := os.fork()):
            threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
            _work(main, request)
        print(f"\n{ENDED}{os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])}", flush=True)
        signal.alarm(IDLE_SECONDS)


if __name__ == "__main__":
    # The package's own __init__ would import NumPy and IREE's runtime, which takes longer than a small compile.
    package = sys.modules["torchkiln"] = types.ModuleType("torchkiln")
    package.__path__ = [os.path.abspath(os.path.join(__file__, "..", "..", ".."))]
    program = importlib.import_module(sys.argv[1])
    if sys.argv[2:]:
        _work(program.main, {"arguments": sys.argv[2:]})
    _serve(program.main)
    os._exit(0)
