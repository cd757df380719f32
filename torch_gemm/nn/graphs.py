"""A CUDA graph replays the kernels and addresses that it captured, whatever has since become of the layers."""

import gc
import warnings

import torch


def warn_of_stale_graphs(device: torch.device) -> None:
    """For a change of calibration or groups. The usual order, which is to make it before any capture, stays silent."""
    if device.type == "cuda" and _a_graph_may_exist():
        warnings.warn(
            "tgemm: the calibration or the weights' groups changed, so CUDA graphs that hold this model "
            "must be captured again. Replaying an earlier one gives wrong results",
            stacklevel=2,
        )


def _a_graph_may_exist() -> bool:
    # A layer cannot note its own capture, because compiled code does not run its forward.
    # gc.freeze(), which servers call after capturing, hides objects from the search.
    return gc.get_freeze_count() > 0 or any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())
