"""Builds the sdist, builds a wheel from it, installs that outside the checkout and runs the examples on it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

INT8_ERROR = 0.02
WITHOUT_IMPORT = "import torch; assert torch.compile(lambda x: x @ x.T, backend='tgemm')(torch.ones(1, 3)) == 3"


def python(*arguments: str | Path, cwd: Path = Path()) -> None:
    subprocess.run([sys.executable, *arguments], cwd=cwd, check=True)


def run_cpp_example(site: Path, build: Path) -> None:
    query = [sys.executable, "-c", "import torch_gemm; print(torch_gemm.cmake_prefix_path, end='')"]
    prefixes = subprocess.check_output(query, cwd=site, text=True)
    subprocess.run(["cmake", "-S", "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefixes}"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    output = subprocess.check_output([build / "mlp"], text=True)
    print(output, end="")
    if not 0 < float(output.split()[-1]) < INT8_ERROR:
        raise SystemExit(f"The C++ example's error is not between 0 and {INT8_ERROR}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        dist, site = Path(name) / "dist", Path(name) / "site"
        python("-m", "build", "--quiet", "--no-isolation", "--skip-dependency-check", "--outdir", dist)
        (wheel,) = dist.glob("*-abi3-*.whl")
        python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel)
        # A script's own folder comes first on the import path.
        python(shutil.copy("examples/demo.py", site), cwd=site)
        python("-c", WITHOUT_IMPORT, cwd=site)
        run_cpp_example(site, Path(name) / "cpp")


if __name__ == "__main__":
    main()
