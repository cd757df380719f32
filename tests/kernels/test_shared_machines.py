"""Files of other users, and PyTorch as containers report it."""

import contextlib
import os
import re
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import torch_gemm
from tests.support import each
from torch_gemm.__main__ import main
from torch_gemm.tuning import tuning_file

NOBODY = 65534


@pytest.fixture
def folder(monkeypatch):
    """One that another user can reach, unlike pytest's."""
    if os.geteuid() != 0:
        pytest.skip("acting as a second user needs root")
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        monkeypatch.setenv("TGEMM_TUNING_FILE", f"{name}/tuning.json")
        yield Path(name)
    tuning_file.use_plans({})


@contextlib.contextmanager
def second_user():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@each("modes", [(0o777, 0o644), (0o777, 0o666), (0o1777, 0o666), (0o755, 0o666)])
def test_a_second_user_adds_to_a_shared_tuning_file(folder, modes):
    path = folder / "tuning.json"
    tuning_file.save_plans("gpu", {"first": "sm90:tile=128x128"})
    folder.chmod(modes[0])
    path.chmod(modes[1])
    with second_user():
        tuning_file.check_plans_can_be_saved()
        tuning_file.save_plans("gpu", {"second": "sm80"})
        tuning_file.save_plans("gpu", {"first": "sm90"})
    assert tuning_file.load_plans() == {"gpu": {"first": "sm90", "second": "sm80"}}
    assert (path.stat().st_mode & 0o777, path.stat().st_uid) == (modes[1], 0 if modes[1] == 0o666 else NOBODY)
    assert list(folder.iterdir()) == [path]


@each("case", [(0o755, 0o644, "cannot write"), (0o1777, 0o644, "cannot write"), (0o777, 0o600, "cannot be read")])
def test_tune_refuses_a_file_that_it_could_not_add_to_before_any_work(folder, case):
    tuning_file.save_plans("gpu", {"first": "sm90"})
    folder.chmod(case[0])
    (folder / "tuning.json").chmod(case[1])
    with second_user(), pytest.raises(RuntimeError, match=f"{case[2]}.*TGEMM_TUNING_FILE"):
        torch_gemm.tune(pytest.fail)


def test_a_closed_home_folder_gives_no_warning_and_info_goes_on(folder, monkeypatch, capsys):
    for name in ("TGEMM_TUNING_FILE", "TGEMM_CACHE_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(folder))
    main(["info"])  # imports and opens what it needs
    folder.chmod(0o700)
    with second_user(), warnings.catch_warnings():
        warnings.simplefilter("error")
        tuning_file.load_plans_or_warn()
        capsys.readouterr()
        main(["info"])
    said = capsys.readouterr().out
    assert f"Kernel cache: {folder}/.cache/tgemm cannot be read (Permission denied)" in said
    assert f"Tuning file: {folder}/.local/share/tgemm/tuning.json (none found)" in said


def test_the_requirement_admits_a_pre_release_of_the_oldest_pytorch():
    requirements = re.findall(r'"(torch[><=][^"]*)"', (Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert len(requirements) == 2
    for specifier in (Requirement(text).specifier for text in requirements):
        assert all(version in specifier for version in ("2.11.0a0+eb65b36914.nv26.2", "2.11.0", str(torch.__version__)))
        assert "2.10.1" not in specifier
