"""The one line that `convert` logs."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass

from torch.nn import Module
from tqdm import tqdm

from torch_gemm.nn.weight import QuantizedWeight

logger = logging.getLogger("torch_gemm")


@dataclass(frozen=True)
class Reason:
    """Why a weight is not in the precision that was asked for, and how to get it there."""

    why: str
    remedy: str | None = None
    level: int = logging.WARNING


FILTERED = Reason("left alone, as the filter asks", level=logging.INFO)
HEAD = Reason("not quantised, as the output head", "pass quantize_head=True", logging.INFO)
TIED = Reason("not quantised, so that the weight stays tied")
CONVERTED = Reason("left alone, because it is converted already")
HOOKED = Reason("left alone, because it has hooks, or a forward of its own", "add them after convert")
OFFLOADED = Reason("left alone, because accelerate offloads it", "load with torch_gemm.from_pretrained")
FOREIGN = Reason("left alone, because another library quantised it", "load with torch_gemm.from_pretrained")
NO_PARAMETER = Reason("left alone, because its weight is no plain parameter of a 16-, 32- or 64-bit float type")
ROUTER = Reason("not quantised, as a router", level=logging.INFO)
READ_WIDE = Reason("not quantised, because MultiheadAttention reads the weight, which is slower unless it has 16 bits")


class Report:
    def __init__(self, model: Module) -> None:
        self.model, self.bytes_before = model, _bytes_of(model)
        self.weights = sum(parameter.numel() for parameter in model.parameters())
        self.taken = 0
        self.left: dict[Reason, list[str]] = defaultdict(list)

    def log(self, precision: str | None) -> None:
        share, what = self.taken / max(self.weights, 1), f"to {precision}" if precision else "as they are"
        before, after = (tqdm.format_sizeof(size, "B") for size in (self.bytes_before, _bytes_of(self.model)))
        parts = [f"converted {share:.1%} of the weights {what}, {before} before and {after} after"]
        for reason, paths in self.left.items():
            parts.append(f"{reason.why}: {listed(paths)}" + f" ({reason.remedy})" * bool(reason.remedy))
        level = max((reason.level for reason in self.left), default=logging.INFO)
        logger.log(level, "tgemm: %s", "; ".join(parts))


def _bytes_of(model: Module) -> int:
    tensors = [*model.parameters(), *model.buffers()]
    parts = (each.stored.by_name().values() if isinstance(each, QuantizedWeight) else [each] for each in tensors)
    return sum(tensor.numel() * tensor.element_size() for part in parts for tensor in part)


def listed(paths: list[str]) -> str:
    """Paths that differ in their numbers alone go by one pattern."""
    alike = defaultdict(list)
    for path in paths:
        alike[re.sub(r"\b\d+\b", "*", path)].append(path)
    return ", ".join(same[0] if len(same) == 1 else f"{len(same)} of {pattern}" for pattern, same in alike.items())
