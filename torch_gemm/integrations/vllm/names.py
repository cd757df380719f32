"""The values of `--quantization`."""

from torch_gemm.formats import PRECISIONS

NAME = "tgemm"
# The precision that each name asks for.
NAMES: dict[str, str | None] = {NAME: None} | {f"{NAME}_{precision}": precision for precision in PRECISIONS}
