import re

import pytest
import torch
from support import each, explain, needs_gpu

from torch_gemm.__main__ import main
from torch_gemm.tuning import tuning_file


def run(capsys, line):
    main(line.split())
    return capsys.readouterr().out


def test_info(capsys):
    said = run(capsys, "info")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "GPU: none"
    assert all(words in said for words in (torch.__version__, "NVRTC 1", gpu, "Kernel cache"))


def test_clearing_the_cache_removes_kernels_alone(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "my.kernel").touch()
    explain(8, 8, 8).compile()
    assert run(capsys, "cache").startswith("1 kernels")
    assert run(capsys, "cache clear").startswith("0 kernels")
    assert [path.name for path in tmp_path.iterdir()] == ["my.kernel"]


@each("line", ["", "bench 1 2", "bench 0 8 8", "tune 8 8 2147483648", "bench 8 8 x", "cache burn"])
def test_bad_lines(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        run(capsys, line)
    assert "error: " in capsys.readouterr().err


@needs_gpu
@each("case", [("bf16", 2), ("fp8", 2), ("int8", 1)])
def test_bench(capsys, case):
    dtype, contenders = case  # torch._int_mm refuses 16 rows
    assert len(re.findall(r"\d us .* TFLOP/s", run(capsys, f"bench 16 1024 1024 --dtype {dtype}"))) == contenders


@needs_gpu
def test_tune(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TGEMM_TUNING_FILE", str(tmp_path / "plans.json"))
    assert "us with sm90:" in run(capsys, "tune 4 64 64")
    assert "1x4x64x64" in (tmp_path / "plans.json").read_text()
    tuning_file.use_plans({})
