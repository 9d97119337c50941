"""Races torchkiln against other ways to run PyTorch models on a CPU. Run it with `make bench`."""

import os
import sys

# Both peers report usage over the network unless they are stopped before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
