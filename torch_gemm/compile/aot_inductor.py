"""Before PyTorch 2.13, AOTInductor hands a custom op another dtype than the one given (pytorch/pytorch#173562).

So while it traces, a call with a dtype goes to the op's private twin, which takes the dtype's name.
"""

import sys
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

_OPS = ("gemm", "gemm_quant", "reduce", "quantize")


def pass_dtypes_by_name() -> None:
    if torch.__version__ < "2.13":
        for name in _OPS:
            torch.library.register_torch_dispatch(f"tgemm::{name}", FunctionalTensorMode, _dispatch)


def _dispatch(mode: Any, op: Any, types: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    inductor = sys.modules.get("torch._inductor.virtualized")
    if inductor and inductor.V.aot_compilation is True:
        op = getattr(torch.ops.tgemm, f"_{op.overloadpacket.__name__}_by_name").default
        arguments = tuple(_named(value) for value in arguments)
        options = {name: _named(value) for name, value in options.items()}
    return mode.__torch_dispatch__(op, types, arguments, options)


def _named(value: Any) -> Any:
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
