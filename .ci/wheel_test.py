"""Builds the sdist, builds a wheel from it, installs that outside the checkout and runs the demo on it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def python(*arguments: str | Path, cwd: Path = Path()) -> None:
    subprocess.run([sys.executable, *arguments], cwd=cwd, check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        dist, site = Path(name) / "dist", Path(name) / "site"
        python("-m", "build", "--quiet", "--no-isolation", "--skip-dependency-check", "--outdir", dist)
        (wheel,) = dist.glob("*-abi3-*.whl")
        python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel)
        # A script's own folder comes first on the import path.
        python(shutil.copy("examples/demo.py", site), cwd=site)


if __name__ == "__main__":
    main()
