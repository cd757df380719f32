import argparse
import re

import pytest
import torch

from tests.support import each, explain, gemm, needs_gpu
from tests.support.small_models import assert_near, rows, transformer
from torch_gemm.__main__ import gemm_arguments, main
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


@pytest.mark.exhaustive
def test_warmup_fills_the_cache_from_a_config_alone(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TGEMM_CACHE_DIR", str(tmp_path / "cache"))
    model = transformer()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    said = run(capsys, f"warmup {tmp_path} --precision int8_weight --max-tokens 1 --arch sm_90")
    assert int(said.split()[0]) == len(list((tmp_path / "cache").iterdir())) > 1
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="without --arch needs a CUDA GPU"):
        run(capsys, f"warmup {tmp_path}")


BAD_PRECISIONS = [
    "bench 8 8 8 --precision int3",
    "tune 8 8 8 --group-size 32",
    "bench 8 8 8 --precision fp8 --dtype int8",
]


@each("line", ["", "bench 1 2", "bench 0 8 8", "tune 8 8 2147483648", "bench 8 8 x", "cache burn", *BAD_PRECISIONS])
def test_bad_lines(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        run(capsys, line)
    assert "error: " in capsys.readouterr().err


@needs_gpu
@each("case", [("bf16", 2), ("fp8", 2), ("int8", 1)])
def test_bench(capsys, case):
    dtype, contenders = case  # torch._int_mm refuses 16 rows
    assert len(re.findall(r"\d us .* TFLOP/s", run(capsys, f"bench 16 1024 1024 --dtype {dtype}"))) == contenders


@each("case", [("fp8", None), ("int8_weight", 32)])
def test_bench_gives_each_set_of_inputs_a_weight_of_its_own(case):
    sets = [(rows(4), rows(64).t()) for _ in range(2)]
    arguments = gemm_arguments(sets, argparse.Namespace(N=64, K=256, precision=case[0], group_size=case[1]))
    assert_near(gemm(**arguments(*sets[0])), torch.matmul(*sets[0]), case[0])
    assert arguments(*sets[0])["b"].data_ptr() != arguments(*sets[1])["b"].data_ptr()


@needs_gpu
def test_bench_a_low_bit_weight(capsys):
    assert len(re.findall(r"\d us .* TFLOP/s", run(capsys, "bench 16 1024 1024 --precision int4_weight"))) == 2


@needs_gpu
def test_tune_a_low_bit_weight(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TGEMM_TUNING_FILE", str(tmp_path / "plans.json"))
    monkeypatch.setattr("torch_gemm.tuning.tune._MOST_CANDIDATES", 2)
    assert "1x4x64x256" in run(capsys, "tune 4 64 256 --precision int4_weight")
    tuning_file.use_plans({})


@needs_gpu
def test_tune(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TGEMM_TUNING_FILE", str(tmp_path / "plans.json"))
    winner = run(capsys, "tune 4 64 64").split(" us with ")[1].split()[0]
    assert f'"{winner}"' in (tmp_path / "plans.json").read_text()
    assert "1x4x64x64" in (tmp_path / "plans.json").read_text()
    tuning_file.use_plans({})
