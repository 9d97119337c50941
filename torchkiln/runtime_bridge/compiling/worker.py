"""Starts the compiler process: `python worker.py MODULE [ARGUMENT...]` calls `main(settings, *arguments)` of MODULE.

The process is started before its input is ready, and imports the compiler meanwhile. It then reads a line of JSON with
more arguments and the settings from its standard input, which is empty if all arguments are on the command line.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import types

if __name__ == "__main__":
    # The package's own __init__ would import NumPy and IREE's runtime, which takes longer than a small compile.
    package = sys.modules["torchkiln"] = types.ModuleType("torchkiln")
    package.__path__ = [os.path.abspath(os.path.join(__file__, "..", "..", ".."))]
    main = importlib.import_module(sys.argv[1]).main
    from torchkiln.runtime_bridge.compiling.settings import Settings

    request = json.loads(sys.stdin.readline() or "{}")
    if arguments := [*sys.argv[2:], *request.pop("arguments", ())]:
        main(Settings(**request), *arguments)
    os._exit(0)  # freeing the IR would only take time
