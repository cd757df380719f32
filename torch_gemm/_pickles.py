"""A pickle names a class or function by the module that defined it, so those of release 0.1.0 stay importable."""

import sys

_MOVED = {
    "_calibrate": "convert.calibration",
    "_checkpoints": "nn.loading",
    "_convert": "convert.conversion",
    "_fused": "convert.fused",
    "_plans": "tuning.plans",
    "_tune": "tuning.tune",
    "_warmup": "tuning.warmup",
}


def alias_moved_modules() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"torch_gemm.{old}"] = sys.modules[f"torch_gemm.{new}"]
