"""The file of tuned plans: `{"format": 1, "gpus": {GPU name: {problem: plan text}}}`."""

import fcntl
import json
import os
import shutil
import stat
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch

FORMAT = 1
_ELSEWHERE = "Change its permissions, or set TGEMM_TUNING_FILE"

PlansByGpu = dict[str, dict[str, str]]


def tuning_path() -> Path:
    folder = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.path.expanduser(os.environ.get("TGEMM_TUNING_FILE") or f"{folder}/tgemm/tuning.json"))


def load_plans() -> PlansByGpu:
    """Put the file's plans to use, if there is one. Raises RuntimeError for one that cannot be used."""
    path = tuning_path()
    try:
        text = path.read_bytes()
        return _use(json.loads(text)) if text.strip() else {}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        # A home folder that is closed to this user says nothing about a file in it.
        if not os.environ.get("TGEMM_TUNING_FILE") and not os.path.exists(path):
            return {}
        raise RuntimeError(f"tgemm: the tuning file {path} cannot be read ({error.strerror}). {_ELSEWHERE}") from error
    except (ValueError, RuntimeError) as error:
        raise RuntimeError(f"tgemm: the tuning file {path} cannot be used ({error}). Move it away") from error


def check_plans_can_be_saved() -> None:
    load_plans()
    path = Path(os.path.realpath(tuning_path()))
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if not (_is_writable(path) or _can_replace(path, folder)):
        raise RuntimeError(f"tgemm: this user cannot write the tuning file {path}. {_ELSEWHERE}")


def load_plans_or_warn() -> None:
    try:
        load_plans()
    except RuntimeError as error:
        warnings.warn(f"{error}. Until then the planner chooses.", stacklevel=2)


def use_plans(plans: PlansByGpu) -> None:
    entries = [(gpu, problem, plan) for gpu, own in plans.items() for problem, plan in own.items()]
    torch.ops.tgemm._set_tuned_plans(str(tuning_path()), *([entry[i] for entry in entries] for i in range(3)))


def save_plans(gpu: str, winners: dict[str, str]) -> None:
    """Add to the file, which other processes and other users may be reading or adding to."""
    path = tuning_path().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        # A lock file would belong to whoever came first.
        folder = os.open(path.parent, os.O_RDONLY)
        cleanup.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX)
        plans = load_plans()
        plans.setdefault(gpu, {}).update(winners)
        _write(path, (json.dumps({"format": FORMAT, "gpus": plans}, indent=1, sort_keys=True) + "\n").encode())
    use_plans(plans)


def _write(path: Path, contents: bytes) -> None:
    """By an atomic rename, unless that is forbidden or would take the file from its owner or group."""
    draft = path.with_name(f"{path.name}.{os.geteuid()}.new")
    try:
        if _can_replace(path, path.parent):
            draft.write_bytes(contents)
            if not _is_writable(path) or _owners(draft) == _owners(path):
                if path.exists():
                    shutil.copymode(path, draft)
                draft.replace(path)
                return
        with path.open("r+b", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, len(contents))  # a full disk must show before anything is lost
            file.write(contents)
            file.truncate()
    finally:
        if draft.exists():
            draft.unlink()


def _owners(path: Path) -> tuple[int, int]:
    return path.stat().st_uid, path.stat().st_gid


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)


def _can_replace(path: Path, folder: Path) -> bool:
    """In a folder such as /tmp, a file is its owner's alone to replace."""
    guarded = folder.stat().st_mode & stat.S_ISVTX and os.path.exists(path) and path.stat().st_uid != os.geteuid()
    return folder.is_dir() and _is_writable(folder) and not guarded


def _use(contents: object) -> PlansByGpu:
    match contents:
        case {"format": int(version)} if version != FORMAT:
            raise ValueError(f"its format is {version}, and this release reads {FORMAT}")
        case {"format": int(), "gpus": dict(gpus)} if all(isinstance(plans, dict) for plans in gpus.values()):
            use_plans(gpus)  # which refuses whatever is not the text of a plan
            return gpus
    raise ValueError('expected {"format": 1, "gpus": {GPU name: {problem: plan}}}')
