"""Runs the plug-in's tests with each release of vLLM that is named, in an environment of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = ["pytest", "pytest-xdist", "hypothesis", "ninja", "setuptools"]


def run_with(release: str, sdist: Path, folder: Path) -> None:
    python, uv = folder / "venv/bin/python", [sys.executable, "-m", "uv", "--quiet", "--system-certs", "--no-cache"]
    environment = os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    environment["TGEMM_TEST_CHECKPOINTS"] = str(Path("build/checkpoints").resolve())
    install: list[str | Path] = [*uv, "pip", "install", "--python", python]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder / "venv"], check=True)
    subprocess.run([*install, f"vllm=={release}", *TOOLS], check=True)
    subprocess.run([*install, "--no-build-isolation", "--no-deps", sdist], check=True, env=environment)
    # Away from the checkout, whose own torch_gemm is built for another PyTorch.
    for name in ("tests", "benchmarks"):
        shutil.copytree(name, folder / name)
    shutil.copy("pyproject.toml", folder)
    pytest = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "12", "tests/integrations/vllm"]
    subprocess.run([python, *pytest], cwd=folder, check=True, env=environment)


def main() -> None:
    with tempfile.TemporaryDirectory() as dist:
        build = ["build", "--quiet", "--sdist", "--no-isolation", "--skip-dependency-check", "--outdir", dist]
        subprocess.run([sys.executable, "-m", *build], check=True)
        (sdist,) = Path(dist).iterdir()
        for release in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                run_with(release, sdist, Path(folder))


if __name__ == "__main__":
    main()
