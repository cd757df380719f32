"""Builds and runs the C++ programs in host/, which prove the kernels' index arithmetic."""

import os
import subprocess
from pathlib import Path

from support import each

TESTS = Path(__file__).parent


@each("name", [path.stem for path in sorted(TESTS.glob("host/*.cpp"))])
def test_host_program(name, tmp_path):
    build = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-I", TESTS.parent / "csrc"]
    subprocess.run([*build, TESTS / "host" / f"{name}.cpp", "-o", tmp_path / name], check=True)
    run = subprocess.run(tmp_path / name, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
