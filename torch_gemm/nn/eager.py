"""A layer's usual eager call as one dispatch into C++. When decoding, the host's time is the model's."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_autocast_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from torch_gemm.formats import FORMATS
from torch_gemm.formats.base import Quantized
from torch_gemm.formats.eight_bit import SCALE_BLOCK, BlockScaled

if TYPE_CHECKING:
    from torch_gemm.nn.linear import Linear

_linear, _linear_quant = torch.ops.tgemm._linear.default, torch.ops.tgemm._linear_quant.default

_WIDE = torch.float16, torch.bfloat16, torch.float32, torch.float64
# For each precision: the inputs that need no cast, and what the op is told of the format.
_FORMS = {
    precision: (
        {dtype for dtype in _WIDE if format.rows_dtype(dtype) == dtype},
        SCALE_BLOCK if isinstance(format, BlockScaled) else 0,
        format.b_format,
        format.granularity,
    )
    for precision, format in FORMATS.items()
}


def in_one_call(layer: "Linear", x: Any, activation: Any, hands_on: bool) -> Tensor | Quantized | None:
    """None if the call is anything but usual, or if a compiler or a dispatch mode should see its steps."""
    if is_compiling() or is_in_torch_dispatch_mode() or callable(activation):
        return None
    parameters, buffers = layer._parameters, layer._buffers  # far quicker than attributes
    weight: Any = parameters.get("weight")
    dtypes, scale_block, b_format, granularity = _FORMS[layer.precision]
    if type(weight) is not Parameter or "bias" not in parameters or (hands_on and not scale_block):
        return None
    if buffers["channel_scale"] is not None or buffers["input_order"] is not None:
        return None
    x_scale = dtype = None
    if type(x) is Quantized and scale_block:
        (x, x_scale, dtype), granularity = x, None
    elif type(x) is not Tensor or x.dtype not in dtypes or is_autocast_enabled("cuda") or is_autocast_enabled("cpu"):
        return None
    y = (_linear_quant if hands_on else _linear)(
        x,
        weight.t() if layer.transposed else weight,
        parameters["bias"],
        buffers["weight_scale"],
        buffers["weight_zero_point"],
        buffers["weight_scale_2"],
        layer.group_size or scale_block,
        b_format,
        granularity,
        activation,
        layer.batch_invariant,
        x_scale,
        dtype,
    )
    return Quantized(y[0], y[1], dtype or x.dtype) if hands_on else y
