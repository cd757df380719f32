"""Where the GPU's time goes."""

from collections.abc import Callable

import torch

LISTED = 14


def longest_kernels(run: Callable[[], object], steps: int) -> str:
    """A line for each, with its time and launches in one of the steps that `run` takes."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        run()
    events = sorted(trace.key_averages(), key=lambda event: -event.device_time_total)[:LISTED]
    return "\n".join(f"{e.device_time_total / steps:10.1f} us {e.count // steps:4} x {e.key[:90]}" for e in events)
