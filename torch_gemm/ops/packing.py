"""Between plain tensors and the packed and interleaved layouts."""

import torch
from torch import Tensor

_NIBBLE_RANGES = {torch.int8: (-8, 7), torch.uint8: (0, 15)}
_FORMAT_DTYPES = {"int4": torch.int8, "uint4": torch.uint8}
_RUN = 32
FP12_PACK = 32


def pack_int4(x: Tensor, dim: int = -1) -> Tensor:
    """Two values a byte along `dim`, the low nibble first: int8 becomes `int4`, and uint8 `uint4`.

    An odd size leaves a spare nibble of 0. Checking the values' range waits for the device.
    """
    if x.dtype not in _NIBBLE_RANGES:
        raise RuntimeError(f"tgemm: x is {x.dtype}, expected torch.int8 or torch.uint8")
    lowest, highest = _NIBBLE_RANGES[x.dtype]
    outside = x[(x < lowest) | (x > highest)]
    if outside.numel() > 0:
        raise RuntimeError(f"tgemm: x holds {outside[0].item()}, expected {lowest} to {highest} for {x.dtype}")
    nibbles = _last(x, dim).view(torch.uint8) & 15
    nibbles = torch.nn.functional.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).movedim(-1, dim).contiguous()


def unpack_int4(x: Tensor, format: str, dim: int = -1) -> Tensor:
    """Both values of each byte along `dim`: as int8 for the format `int4`, and as uint8 for `uint4`."""
    if x.dtype != torch.uint8:
        raise RuntimeError(f"tgemm: x is {x.dtype}, expected torch.uint8")
    if format not in _FORMAT_DTYPES:
        raise RuntimeError(f"tgemm: format is {format!r}, expected 'int4' or 'uint4'")
    packed = _last(x, dim).view(_FORMAT_DTYPES[format])
    # Shifting down from the top of the byte extends an int8's sign.
    return (torch.stack((packed << 4, packed), -1) >> 4).flatten(-2).movedim(-1, dim).contiguous()


def pack_fp12(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A `[..., N, K]` weight in 12 bits, and a bfloat16 power of two for each row. docs/operators.md has the layout.

    Checking that the values are finite waits for the device.
    """
    if not weight.is_floating_point() or weight.dim() < 2:
        raise RuntimeError(
            f"tgemm: weight is {weight.dtype} of shape {list(weight.shape)}, expected [..., N, K] floats"
        )
    values = torch.nn.functional.pad(weight.detach().bfloat16(), (0, -weight.size(-1) % FP12_PACK))
    largest = torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1, keepdim=True)
    if not (largest.is_meta or largest.isfinite().all()):
        raise ValueError("tgemm: the weight holds NaN or infinity in bfloat16, expected finite values for 12 bits")
    scale = (largest.view(torch.int16) & 0x7F80).clamp(min=0x80).view(torch.bfloat16)
    # The smallest step is 2^-21, and float16 has the same exponent bias.
    bits = (values.float() / scale).mul_(2**21).round_().div_(2**21).half().view(torch.int16)
    runs = bits.unflatten(-1, (bits.size(-1) // FP12_PACK, 2, 2, 4, 2)).transpose(-3, -2).flatten(-2)
    low, high = (runs >> 3).to(torch.uint8), ((runs >> 11 & 7) | (runs >> 8 & 0x80)).to(torch.uint8)
    first, second = high.unbind(-3)
    nibbles = first | second << 4 | second.roll(1, -1) >> 4
    return torch.cat([nibbles.unsqueeze(-3), low], -3).flatten(-4), scale


def unpack_fp12(x: Tensor) -> Tensor:
    """The values of `pack_fp12`'s bytes in float32, without their scale and with each row's padding."""
    if x.dtype != torch.uint8 or x.dim() == 0 or x.size(-1) % fp12_bytes(1):
        raise RuntimeError(f"tgemm: x is {x.dtype} of shape {list(x.shape)}, expected uint8 in whole packs of 48")
    packs: Tensor = x.unflatten(-1, (x.size(-1) // fp12_bytes(1), 3, 4, 4))
    nibbles = packs[..., 0, :, :]
    high = torch.stack([nibbles, nibbles >> 4 | nibbles.roll(-1, -1) << 4], -3).short()
    bits = (high & 0x80) << 8 | (high & 7) << 11 | packs[..., 1:, :, :].short() << 3
    values: Tensor = bits.view(torch.float16).float().unflatten(-1, (2, 2))
    return values.transpose(-3, -2).flatten(-5)


def fp12_bytes(values: int) -> int:
    return -(-values // FP12_PACK) * 48


def interleave(x: Tensor) -> Tensor:
    """`[R, K]` as `[K/32, R, 32]`."""
    if x.dim() != 2 or x.shape[1] % _RUN != 0:
        raise RuntimeError(f"tgemm: x has shape {list(x.shape)}, expected [R, K] with K a multiple of {_RUN}")
    return x.reshape(x.shape[0], x.shape[1] // _RUN, _RUN).transpose(0, 1).contiguous()


def deinterleave(x: Tensor) -> Tensor:
    """`[K/32, R, 32]` as `[R, K]`."""
    if x.dim() != 3 or x.shape[2] != _RUN:
        raise RuntimeError(f"tgemm: x has shape {list(x.shape)}, expected [K/{_RUN}, R, {_RUN}]")
    return x.transpose(0, 1).flatten(1).contiguous()


def _last(x: Tensor, dim: int) -> Tensor:
    if not -x.dim() <= dim < x.dim():
        raise RuntimeError(f"tgemm: dim is {dim}, expected a dimension of x, which has shape {list(x.shape)}")
    return x.movedim(dim, -1)
