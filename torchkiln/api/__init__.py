"""What joins the stages: exports, comparisons with eager, and the torch.compile backend."""

import importlib.util

for _needed in ("torch", "iree.compiler"):
    if importlib.util.find_spec(_needed) is None:
        raise ModuleNotFoundError(
            f"{_needed} is missing, so this installation can run artifacts but not export or compile models. "
            "Install the whole torchkiln package where you compile: pip install . in its checkout, or its wheel",
            name=_needed,
        )
