"""The contract in float64, written apart from the implementations that it checks."""

import torch
import torch.nn.functional as F

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

ACTIVATIONS = {
    "relu": torch.relu,
    "gelu": lambda y: y * torch.special.ndtr(y),
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "quick_gelu": lambda y: y * torch.sigmoid(1.702 * y),
}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def activate(y, activation):
    if activation in GATES:
        gate, up = y.chunk(2, -1)
        return ACTIVATIONS[GATES[activation]](gate) * up
    return ACTIVATIONS[activation](y) if activation else y


def by_row(tensor):
    return tensor.double().reshape(-1, 1) if tensor.dim() < 2 else tensor.double()


def convert(y, dtype, out_format=None, zero=0):
    if out_format:
        lowest = -8 if out_format == "int4" else 0
        nibbles = (y.nan_to_num(0).round() + zero).clamp(lowest, lowest + 15).long() % 16
        nibbles = F.pad(nibbles, (0, y.shape[-1] % 2))
        return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)
    if not dtype.is_floating_point:
        return (y.nan_to_num(0).round() + zero).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
    return (y.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if dtype in FP8 else y).to(dtype)


def epilogue(
    sums,
    default_dtype,
    *,
    c=None,
    bias=None,
    scale_a=None,
    scale_b=None,
    out_scale=None,
    out_zero=None,
    alpha=1,
    beta=1,
    activation=None,
    out_dtype=None,
    out_format=None,
    epilogue=None,
    epilogue_args=(),
):
    y = alpha * sums
    if scale_a is not None:
        y = y * by_row(scale_a)
    if scale_b is not None:
        y = y * scale_b.double()
    if c is not None and beta != 0:
        y = y + beta * c.double()
    if bias is not None:
        y = y + bias.double()
    y = activate(y, activation)
    if epilogue:
        wide = [x.double() if torch.is_tensor(x) and x.dtype != torch.bool else x for x in epilogue_args]
        y = epilogue(y, *wide).double()
    if out_scale is not None:
        y = y / out_scale.double()
    if default_dtype == torch.int32 and (scale_a is not None or scale_b is not None):
        default_dtype = torch.bfloat16
    return convert(y, out_dtype or default_dtype, out_format, 0 if out_zero is None else out_zero.item())


def unpacked(tensor, format):
    """The values of each byte along the last dimension."""
    if format is None:
        return tensor
    if format == "fp12":
        return fp12_values(tensor)
    nibbles = torch.stack([tensor.long() % 16, tensor.long() // 16], -1).flatten(-2)
    if format == "fp4":
        return torch.tensor(FP4_MAGNITUDES, device=tensor.device)[nibbles % 8] * (1 - 2 * (nibbles // 8))
    return (nibbles - 16 * (nibbles > 7) if format == "int4" else nibbles).to(torch.int8)


def fp12_places(device):
    """For each value of a pack: the index of its low byte, of the word with its nibble, and its first bit there."""
    k = torch.arange(32, device=device)
    run, word, byte = k // 16, k % 8 // 2, k % 2 + 2 * (k // 8 % 2)
    return 16 + 16 * run + 4 * word + byte, word, 8 * byte + 4 * run


def fp12_values(tensor):
    packs, (low, word, bit) = tensor.long().unflatten(-1, (-1, 48)), fp12_places(tensor.device)
    words = sum(packs[..., 4 * word + i] << 8 * i for i in range(4))
    code, sign = (words >> bit & 7) << 8 | packs[..., low], words >> (bit + 7) % 32 & 1
    exponent, mantissa = code >> 7, code & 127
    magnitude = (mantissa + 128 * (exponent > 0)) * torch.exp2(exponent.clamp(min=1).double() - 22)
    return ((1 - 2 * sign) * magnitude).flatten(-2)


def spread(scale, dim, size, block=128):
    """One scale for each of `size` values, from one for each block."""
    return scale.double().index_select(dim, torch.arange(size, device=scale.device) // block)


def dequantized(b, *, b_format=None, scale_b=None, zero_b=None, scale_b2=None, scale_block=0):
    """The values of a low-bit weight, `[..., K, N]`."""
    b = unpacked(b.mT, b_format).mT.double()
    k, n = b.shape[-2:]

    def for_each_value(term, default):
        if term is None:
            return default
        if term.dtype == torch.float8_e8m0fnu:
            exponent = term.view(torch.uint8).double()
            term = torch.where(exponent == 255, torch.nan, torch.exp2(exponent - 127))
        term = torch.atleast_2d(term.double())
        term = term if term.shape[-1] in (1, n) else spread(term, -1, n)
        return term if term.shape[-2] == 1 else spread(term, -2, k, scale_block)

    return (b - for_each_value(zero_b, 0)) * for_each_value(scale_b, 1) * for_each_value(scale_b2, 1)


def gemm(a, b, *, interleave=0, **arguments):
    for without_effect in ("b_sums", "split_k", "split_k_mode", "fast_accum", "batch_invariant", "plan"):
        arguments.pop(without_effect, None)
    if not arguments.get("a_format") and (arguments.get("b_format") or b.itemsize < a.itemsize):
        return low_bit_gemm(a, b, **arguments)
    if not interleave:
        return plain_gemm(a, b, **arguments)
    if "c" in arguments:
        arguments["c"] = torch.hstack(arguments["c"].double().expand(b.shape[1] // 32, a.shape[1], 32).unbind())
    a, b = (operand.permute(1, 0, 2).flatten(1) for operand in (a, b))
    return torch.stack(plain_gemm(a, b.t(), **arguments).split(32, 1))


def low_bit_gemm(a, b, *, a_format=None, **arguments):
    if b.dim() == 1:
        return low_bit_gemm(a, b[:, None], **arguments).squeeze(-1)
    names = {"b_format", "scale_b", "zero_b", "scale_b2", "scale_block"} & arguments.keys()
    weight = dequantized(b, **{name: arguments.pop(name) for name in names})
    default_dtype, a, scale_a = torch.bfloat16 if a.dtype in FP8 else a.dtype, a.double(), arguments.get("scale_a")
    if scale_a is not None and scale_a.dim() > 1 and scale_a.shape[-1] != 1:
        a = a * spread(arguments.pop("scale_a"), -1, a.shape[-1])
    return epilogue(a @ weight[..., : a.shape[-1], :], default_dtype, **arguments)


def plain_gemm(a, b, *, zero_a=None, a_format=None, b_format=None, scale_block=0, **arguments):
    if a_format:
        a, b = unpacked(a, a_format), unpacked(b.mT, b_format).mT
    default_dtype = torch.int32 if not a.dtype.is_floating_point else torch.bfloat16 if a.dtype in FP8 else a.dtype
    a, b = a.double() if zero_a is None else a.double() - by_row(zero_a), b.double()
    scale_a, scale_b = arguments.get("scale_a"), arguments.get("scale_b")
    if scale_block and scale_a is not None and scale_a.dim() > 1 and scale_a.shape[-1] != 1:
        a, default_dtype = a * spread(arguments.pop("scale_a"), -1, a.shape[-1]), torch.bfloat16
    if scale_block and scale_b is not None and scale_b.dim() > 1:
        k, n = b.shape[-2:]
        scale_b = arguments.pop("scale_b").double()
        scale_b = scale_b if scale_b.shape[-1] in (1, n) else spread(scale_b, -1, n)
        b, default_dtype = b * (scale_b if scale_b.shape[-2] == 1 else spread(scale_b, -2, k)), torch.bfloat16
    sums = a @ b
    return epilogue(sums.long().int().double() if default_dtype == torch.int32 else sums, default_dtype, **arguments)


def grouped_gemm(a, b, offsets, *, a_rows=None, scale_a=None, **arguments):
    if a_rows is not None:
        inside = ((a_rows >= 0) & (a_rows < len(a)))[:, None]
        taken = a_rows.clamp(0, len(a) - 1)
        if scale_a is not None and scale_a.numel() > 1:
            scale_a = torch.where(inside, by_row(scale_a)[taken], 0)
        a = torch.where(inside, a.double()[taken], 0).to(a.dtype)
    of_groups = {name: arguments.pop(name) for name in ("bias", "scale_b", "zero_b", "scale_b2") if name in arguments}

    def product(group, rows):
        own = {name: tensor[group] if tensor.numel() > 1 else tensor for name, tensor in of_groups.items()}
        if scale_a is not None:
            own["scale_a"] = scale_a[rows] if scale_a.numel() > 1 else scale_a
        return gemm(a[rows], b[group], **own, **arguments)

    sample = product(0, slice(1))
    result, start = torch.zeros(len(a), sample.shape[1], device=a.device).to(sample.dtype), 0
    for group, end in enumerate(offsets.tolist()):
        end = min(max(end, start), len(a))
        if end > start:
            result[start:end] = product(group, slice(start, end))
        start = end
    return result


def experts(x, ids, weights, gate_up, down, activation="swiglu", gate_up_bias=None, down_bias=None):
    result = torch.zeros(len(x), down.shape[1], dtype=torch.float64, device=x.device)
    for expert in set(ids.flatten().tolist()) & set(range(len(down))):
        token, slot = torch.where(ids == expert)
        y = x[token].double() @ gate_up[expert].double().T + (0 if gate_up_bias is None else gate_up_bias[expert])
        y = activation(y) if callable(activation) else activate(y, activation)
        y = y @ down[expert].double().T + (0 if down_bias is None else down_bias[expert])
        result.index_add_(0, token, y * weights[token, slot, None].double())
    return result


def quantize(x, dtype, granularity):
    magnitudes = x.double().abs()
    if granularity in ("tensor", "row"):
        largest = magnitudes.amax(-1, keepdim=True) if granularity == "row" else magnitudes.amax()
    else:
        largest = torch.stack([block.amax(-1) for block in magnitudes.split(128, -1)], -1)
    if granularity == "tile":
        largest = torch.stack([block.amax(-2) for block in largest.split(128, -2)], -2)
    limit = torch.finfo(dtype).max if dtype in FP8 else 127
    divisor = scale = torch.where(largest == 0, 1, largest / limit).float()
    for dim in {"block": [-1], "tile": [-1, -2]}.get(granularity, []):
        divisor = spread(divisor, dim, x.shape[dim])
    return convert((x.double() / divisor).float().double(), dtype), scale


def gemm_quant(a, b, *, out_dtype=torch.float8_e4m3fn, **arguments):
    return quantize(gemm(a, b, out_dtype=torch.float32, **arguments), out_dtype, "block")


def reduce(partials, **arguments):
    return epilogue(partials.double().sum(0), partials.dtype, **arguments)
