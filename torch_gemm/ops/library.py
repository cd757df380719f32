"""Importing this loads the C++ library, which registers the ops."""

from pathlib import Path

import torch

_REBUILD = (
    "Build it against this PyTorch: run `pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall` "
    "with tgemm's checkout, sdist or git URL, or `make build` in a checkout."
)


def _load_library() -> None:
    package = Path(__file__).parents[1]
    library, built_for = package / "_C.abi3.so", package / "built_for.txt"
    if not (library.exists() and built_for.exists()):
        raise ImportError(f"torch_gemm's library is not built in {package}. {_REBUILD}")
    # LibTorch's C++ interface changes between releases, and a mismatch can crash as well as fail to load.
    version = built_for.read_text()
    if version != torch.__version__:
        raise ImportError(f"torch_gemm was built for PyTorch {version}, but this is {torch.__version__}. {_REBUILD}")
    torch.ops.load_library(str(library))


_load_library()
