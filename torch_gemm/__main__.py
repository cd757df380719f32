"""The command line of tgemm."""

import argparse
import copy
import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import torch_gemm
from torch_gemm.formats import PRECISIONS
from torch_gemm.nn import Linear
from torch_gemm.nn.functional import operands
from torch_gemm.ops.calls import Arguments
from torch_gemm.tuning.timing import STEADY_ROUNDS, Contender, Inputs, input_sets, race
from torch_gemm.tuning.tuning_file import tuning_path

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}


def info(_: argparse.Namespace) -> None:
    print(f"tgemm {torch_gemm.__version__} in {Path(torch_gemm.__file__).parent}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    major, minor = divmod(torch.ops.tgemm._nvrtc_version(), 100)
    print(f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}, NVRTC {major}.{minor}")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        architecture = 10 * gpu.major + gpu.minor
        families = ", ".join(torch.ops.tgemm._families(architecture))
        print(f"GPU {index}: {gpu.name}, sm_{architecture}, {gpu.multi_processor_count} SMs; families: {families}")
    if not torch.cuda.is_available():
        print("GPU: none")
    print(f"Kernel cache: {describe_cache()}")
    print(f"Tuning file: {tuning_path()}{'' if os.path.exists(tuning_path()) else ' (none found)'}")


def cached_kernels() -> list[Path]:
    try:
        entries = list(Path(torch_gemm.cache_info().directory).iterdir())
    except FileNotFoundError:
        return []
    return [path for path in entries if path.match("[0-9a-f]" * 40 + ".kernel")]


def describe_cache() -> str:
    try:
        sizes = [path.stat().st_size for path in cached_kernels()]
    except OSError as error:
        return f"{torch_gemm.cache_info().directory} cannot be read ({error.strerror})"
    return f"{len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB in {torch_gemm.cache_info().directory}"


def cache(args: argparse.Namespace) -> None:
    if args.action == "clear":
        for path in cached_kernels():
            path.unlink(missing_ok=True)
    print(describe_cache())


def random_layer(args: argparse.Namespace) -> Inputs:
    if not torch.cuda.is_available():
        raise RuntimeError("tgemm: this command needs a CUDA GPU, and PyTorch finds none")
    x, weight = (torch.randn(rows, args.K, device="cuda").mul_(16).to(DTYPES[args.dtype]) for rows in (args.M, args.N))
    return x, weight.t()


def converted(b: Tensor, args: argparse.Namespace) -> Linear:
    layer = torch.nn.Linear(args.K, args.N, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(b.t(), requires_grad=False)
    return Linear.from_float(layer, args.precision, group_size=args.group_size)


def gemm_arguments(sets: list[Inputs], args: argparse.Namespace) -> Callable[[Tensor, Tensor], Arguments]:
    """From a set of inputs. With a precision each set has a layer of its own, so that the weights rotate too."""
    if args.precision is None:
        return lambda a, b: {"a": a, "b": b}
    first = converted(sets[0][1], args)
    weights = {id(b): copy.deepcopy(first).stored() for _, b in sets}

    def arguments(a: Tensor, b: Tensor) -> Arguments:
        format, stored = weights[id(b)]
        rows = torch_gemm.quantize(a, format.input_type, format.granularity) if format.granularity else (a, None)
        return operands(format, stored) | {"a": rows[0], "scale_a": rows[1], "out_dtype": a.dtype}

    return arguments


def pytorch_route(dtype: str) -> tuple[str, Callable[[Tensor, Tensor], Tensor]]:
    if dtype == "fp8":
        one = torch.ones((), device="cuda")
        return "torch._scaled_mm", partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    return ("torch._int_mm", torch._int_mm) if dtype == "int8" else ("torch.matmul", torch.matmul)


def bench(args: argparse.Namespace) -> None:
    sets = input_sets(partial(random_layer, args))
    a, b = sets[0]
    arguments = gemm_arguments(sets, args)
    print(f"{torch.cuda.get_device_name()}, plan {torch_gemm.explain(**arguments(a, b), plan=args.plan)}")
    contenders: dict[str, Contender] = {"tgemm": lambda a, b: torch_gemm.gemm(**arguments(a, b), plan=args.plan)}
    peer, call = pytorch_route(args.dtype)
    try:
        call(a, b)
        contenders[peer] = call
    except RuntimeError as error:
        print(f"{peer} refuses this call: {error}")
    for name, microseconds in race(contenders, sets, STEADY_ROUNDS).items():
        print(f"{name:18}{microseconds:10.1f} us{2e-6 * args.M * args.N * args.K / microseconds:8.1f} TFLOP/s")


def tune(args: argparse.Namespace) -> None:
    a, b = random_layer(args)
    results = torch_gemm.tune(a, b) if args.precision is None else torch_gemm.tune(converted(b, args), a)
    print(*results, f"Saved in {tuning_path()}", sep="\n")


def warmup(args: argparse.Namespace) -> None:
    from torch_gemm.integrations.vllm.ahead import warm_up  # it imports transformers

    count = warm_up(args.model, args.precision, args.max_tokens, args.arch, args.tune)
    print(f"{count} kernels are ready. The cache has {describe_cache()}")


def size(text: str) -> int:
    if not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"is {text}, expected 1 to 2^31 - 1")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_gemm", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")

    def command(run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(run.__name__, help=summary, description=summary)
        own.set_defaults(run=run)
        return own

    command(info, "print what a bug report needs")
    benching = command(bench, "time a linear layer, [M, K] @ [N, K].t(), beside PyTorch's")
    benching.add_argument("--plan", help="a family, or the text of a plan")
    for own in (benching, command(tune, "find and save the fastest plan for a linear layer")):
        for name in "MNK":
            own.add_argument(name, type=size)
        own.add_argument("--dtype", choices=DTYPES, default="bf16")
        own.add_argument("--precision", choices=PRECISIONS, help="quantise the weight, as convert() does")
        own.add_argument("--group-size", type=int, help="how many inputs share a scale of a low-bit weight")
    warming = command(warmup, "fill the kernel cache for serving a model with vLLM, without reading its weights")
    warming.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    warming.add_argument("--precision", choices=PRECISIONS, help="as in --quantization tgemm_<precision>")
    warming.add_argument("--max-tokens", type=size, default=8192, help="vLLM's --max-num-batched-tokens")
    warming.add_argument("--arch", help="compile for such a GPU, as sm_90, in place of this machine's")
    warming.add_argument("--tune", action="store_true", help="first find the fastest plans for vLLM's CUDA graphs")
    caching = command(cache, "show the size of the kernel cache, or clear it")
    caching.add_argument("action", nargs="?", choices=["size", "clear"], default="size")

    args = parser.parse_args(argv)
    if getattr(args, "precision", None) and getattr(args, "dtype", "bf16") not in ("bf16", "fp16"):
        parser.error(f"--dtype is {args.dtype}, expected bf16 or fp16 with --precision")
    if getattr(args, "group_size", None) is not None and args.precision is None:
        parser.error("--group-size needs --precision")
    try:
        args.run(args)
    except (RuntimeError, ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
