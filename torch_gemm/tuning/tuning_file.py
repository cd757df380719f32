"""The file of tuned plans: `{"format": 1, "gpus": {GPU name: {problem: plan text}}}`."""

import fcntl
import json
import os
import warnings
from pathlib import Path

import torch

FORMAT = 1

PlansByGpu = dict[str, dict[str, str]]


def tuning_path() -> Path:
    folder = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(os.environ.get("TGEMM_TUNING_FILE") or f"{folder}/tgemm/tuning.json")


def load_plans() -> PlansByGpu:
    """Put the file's plans to use, if there is one. Raises RuntimeError for one that cannot be used."""
    try:
        return _use(json.loads(tuning_path().read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RuntimeError) as error:
        raise RuntimeError(f"tgemm: the tuning file {tuning_path()} cannot be used ({error}). Move it away") from error


def load_plans_or_warn() -> None:
    try:
        load_plans()
    except RuntimeError as error:
        warnings.warn(f"{error}. Until then the planner chooses.", stacklevel=2)


def use_plans(plans: PlansByGpu) -> None:
    entries = [(gpu, problem, plan) for gpu, own in plans.items() for problem, plan in own.items()]
    torch.ops.tgemm._set_tuned_plans(str(tuning_path()), *([entry[i] for entry in entries] for i in range(3)))


def save_plans(gpu: str, winners: dict[str, str]) -> None:
    """Add to the file, which other processes may be reading or adding to."""
    path = tuning_path().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        plans = load_plans()
        plans.setdefault(gpu, {}).update(winners)
        draft = Path(f"{path}.new")
        draft.write_text(json.dumps({"format": FORMAT, "gpus": plans}, indent=1, sort_keys=True) + "\n")
        draft.replace(path)
    use_plans(plans)


def _use(contents: object) -> PlansByGpu:
    match contents:
        case {"format": int(version)} if version != FORMAT:
            raise ValueError(f"its format is {version}, and this release reads {FORMAT}")
        case {"format": int(), "gpus": dict(gpus)} if all(isinstance(plans, dict) for plans in gpus.values()):
            use_plans(gpus)  # which refuses whatever is not the text of a plan
            return gpus
    raise ValueError('expected {"format": 1, "gpus": {GPU name: {problem: plan}}}')
