"""Runs clang-format and clang-tidy over all C++ and CUDA code."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

DEVICE_CODE = Path(".ci/device_code.cpp")


def tidy(source: Path) -> int:
    torch_folder = Path(torch.__file__).parent
    includes = [torch_folder / "include", *torch_folder.parent.glob("nvidia/*/include")]
    flags = ["-std=c++20", "-Icsrc", "-Itorch_gemm/include", "-DUSE_CUDA"]
    flags += [f"-isystem{folder}" for folder in includes]
    if source == DEVICE_CODE:
        # The target is for the register constraints of inline PTX.
        flags += ["--target=nvptx64", "-D__CUDACC_RTC__"]
    run = subprocess.run(["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True)
    print(run.stdout + run.stderr if run.returncode else "", end="")
    return run.returncode


def main() -> None:
    files = [
        path
        for folder in ("csrc", "tests", ".ci", "examples", "torch_gemm")
        for path in Path(folder).rglob("*")
        if path.suffix in (".h", ".cuh", ".cpp")
    ]
    subprocess.run(["clang-format", "--dry-run", "--Werror", *files], check=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(any(list(pool.map(tidy, (path for path in files if path.suffix == ".cpp")))))


if __name__ == "__main__":
    main()
