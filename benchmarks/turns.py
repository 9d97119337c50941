"""Times calls that take turns within one process, for work with state such as training and generation."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.race import time_calls


def median_milliseconds(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.25)  # so that the last one's threads stop spinning
            times[name] += time_calls(call, 0.3)
    return {name: statistics.median(each) for name, each in times.items()}
