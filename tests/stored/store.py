"""Stores what users of a release have on disk, in a folder named for its version.

Run it once for each release, on that release: `python -m tests.stored.store VERSION`.
"""

import inspect
import json
import os
import re
import sys
from pathlib import Path

import torch

import torch_gemm
from tests.stored.models import FOLDERS, MODELS, WIDTH, BareOps, language_model, new_model
from tests.support import BF16, E4M3, F16, I8, ROOT, explain, meta
from tests.support.small_models import logits, rows, tokens
from torch_gemm.tuning.tuning_file import save_plans

OPS = ["gemm", "gemm_out", "gemm_quant", "grouped_gemm", "reduce", "quantize"]
GPU = "NVIDIA H100 80GB HBM3"
# M, N, K, the operands' type, and the plan. A release's files hold the calls that there were then.
CALLS = [
    (16, 256, 4096, BF16, "sm90:tile=128x96,split_k=5,split_k_mode=serial"),
    (16, 512, 4096, E4M3, "sm90:tile=64x32,split_k=8,split_k_mode=cluster"),
    (1024, 1024, 256, F16, "sm90:tile=128x128,teams=2,patch=2x1,split_k=1"),
    (1024, 1024, 256, I8, "sm90:tile=128x256,teams=1,patch=1x2,split_k=1"),
    (16, 256, 1024, BF16, "sm80:tile=16x64,split_k=2,split_k_mode=batched"),
    (405, 4096, 1024, BF16, "sm90:tile=208x128,swap=1,slices=1,split_k=1"),
    (2304, 2048, 4096, BF16, "sm90:tile=128x256,schedule=cooperative,cluster=1x1,tail_split=4"),
]


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def arguments_of(op):
    return [
        [a.name, "KEYWORD_ONLY" if a.kwarg_only else "POSITIONAL_OR_KEYWORD", default_of(a), str(a.type)]
        for a in getattr(torch.ops.tgemm, op).default._schema.arguments
    ]


def default_of(argument):
    return repr(argument.default_value) if argument.has_default_value() else None


def public_names():
    """Each with its parameters, or None for what cannot be called. Of a class, the members that the docs show."""
    shown = set(re.findall(r"\.(\w+)[(`]", "".join(page.read_text() for page in ROOT.glob("docs/*.md"))))
    found = {f"torch.ops.tgemm.{op}": arguments_of(op) for op in OPS}
    for module in (torch_gemm, torch_gemm.nn, torch_gemm.distributed):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters_of(value) if callable(value) else None
            for attribute in vars(value) if inspect.isclass(value) else ():
                member = getattr(value, attribute)
                if attribute in shown:
                    found[f"{path}.{attribute}"] = parameters_of(member) if callable(member) else None
    return found


def problem_of(m, n, k, dtype):
    return torch.ops.tgemm._candidates(meta(m, k, dtype=dtype), meta(n, k, dtype=dtype).t(), arch="sm_90")[0]


def store_models(folder):
    x, ids, models = rows(5, width=WIDTH), tokens(), {name: new_model(name) for name in MODELS}
    for name in filter(lambda name: "calibrated" in name, MODELS):
        torch_gemm.calibrate(models[name], [x])
    torch.save({name: model.state_dict() for name, model in models.items()}, folder / "state_dicts.pt")
    torch.save(models, folder / "models.pickle")
    results = {name: model(x) for name, model in models.items()}

    parts = [models[name] for name in ("int8 calibrated", "fp8_block", "nvfp4_weight", "single layers")]
    whole = torch.nn.Sequential(*parts, models["mixtures fp8"][:2], BareOps())
    program = torch.export.export(whole, (x,), dynamic_shapes=[{0: torch.export.Dim("rows", min=3, max=64)}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, folder / "program.pt2")

    for name, (kind, options) in FOLDERS.items():
        model = torch_gemm.convert(language_model(kind), **options)
        (torch_gemm.calibrate(model, [ids]) if "calibrated" in name else model).save_pretrained(folder / name)
        results[name] = logits(model, ids)
    torch.save(results | {"input": x, "ids": ids, "program": whole(x)}, folder / "results.pt")


def store_plans(folder):
    plans = [explain(*call[:4], plan=call[4]) for call in CALLS]
    described = [[str(plan), plan.family, plan.tile, plan.split_k, plan.split_k_mode] for plan in plans]
    (folder / "plans.json").write_text(as_lines(described))
    os.environ["TGEMM_TUNING_FILE"] = str(folder / "tuning.json")
    winners = {problem_of(*call[:4]): str(plan) for call, plan in zip(CALLS, plans, strict=True)}
    save_plans(GPU, {key: plan for key, plan in winners.items() if plan.startswith("sm90")})


def as_lines(items):
    return "[\n" + ",\n".join(map(json.dumps, items)) + "\n]\n"


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir(exist_ok=True)
    with torch.no_grad():
        store_models(folder)
    store_plans(folder)
    (folder / "names.json").write_text(as_lines(public_names().items()))
