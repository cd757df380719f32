"""Before PyTorch 2.13, AOTInductor hands a custom op another dtype than the one given (pytorch/pytorch#173562).

So while it traces, a call with a dtype goes to the op's private twin, which takes the dtype's name.
"""

import sys
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

_OPS = ("gemm", "gemm_quant", "grouped_gemm", "_grouped_gemm_quant", "reduce", "quantize")


def pass_dtypes_by_name() -> None:
    if torch.__version__ < "2.13":
        for name in _OPS:
            torch.library.register_torch_dispatch(f"tgemm::{name}", FunctionalTensorMode, _dispatch)


def for_this_compiler(
    op: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    inductor = sys.modules.get("torch._inductor.virtualized")
    if torch.__version__ >= "2.13" or not inductor or inductor.V.aot_compilation is not True:
        return op, arguments, options
    twin = getattr(torch.ops.tgemm, f"_{op.overloadpacket.__name__.removeprefix('_')}_by_name").default
    return twin, tuple(map(_named, arguments)), {name: _named(value) for name, value in options.items()}


def _dispatch(mode: Any, op: Any, types: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    op, arguments, options = for_this_compiler(op, arguments, options)
    return mode.__torch_dispatch__(op, types, arguments, options)


def _named(value: Any) -> Any:
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
