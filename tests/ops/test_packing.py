import re

import pytest
import torch

from tests.support import F32, I8, U8, assert_same, each, gemm, operands
from torch_gemm import deinterleave, interleave, pack_int4, unpack_int4


def test_the_low_nibble_comes_first():
    assert pack_int4(torch.tensor([-1, 2, 3, -8, -3], dtype=I8)).tolist() == [0x2F, 0x83, 0x0D]
    packed = torch.tensor([0x2F, 0x83], dtype=U8)
    assert unpack_int4(packed, "int4").tolist() == [-1, 2, 3, -8]
    assert unpack_int4(packed, "uint4").tolist() == [15, 2, 3, 8]


@each("kind", [("int4", I8, -8), ("uint4", U8, 0)])
@each("dim", [0, 1, -1])
@each("shape", [(4, 6, 10), (2, 0, 4)])
def test_packing_is_undone_along_any_dimension(kind, dim, shape):
    name, dtype, lowest = kind
    x = torch.randint(lowest, lowest + 16, shape, dtype=dtype).mT
    packed = pack_int4(x, dim)
    assert packed.shape[dim] == x.shape[dim] // 2
    assert_same(unpack_int4(packed, name, dim), x)


def test_the_layout_is_that_of_a_4_bit_output():
    a, b = operands(9, 13, 20, I8)
    assert_same(gemm(a, b, out_format="int4"), pack_int4(gemm(a, b, out_dtype=I8).clamp(-8, 7)))


def test_interleaving():
    x = torch.arange(3 * 64, dtype=U8).view(3, 64)
    interleaved = interleave(x)
    assert interleaved.is_contiguous()
    assert_same(interleaved, torch.stack([x[:, :32], x[:, 32:]]))
    assert_same(deinterleave(interleaved), x)


BAD_CALLS = {
    "x is torch.float32": lambda: pack_int4(torch.zeros(2, dtype=F32)),
    "x holds 8, expected -8 to 7": lambda: pack_int4(torch.tensor([7, 8], dtype=I8)),
    "x holds 16, expected 0 to 15": lambda: pack_int4(torch.tensor([16, 0], dtype=U8)),
    "dim is 1": lambda: pack_int4(torch.zeros(2, dtype=I8), 1),
    "x is torch.int8": lambda: unpack_int4(torch.zeros(2, dtype=I8), "int4"),
    "format is 'fp4'": lambda: unpack_int4(torch.zeros(2, dtype=U8), "fp4"),
    "x has shape [2, 33]": lambda: interleave(torch.zeros(2, 33, dtype=I8)),
    "x has shape [2, 32]": lambda: deinterleave(torch.zeros(2, 32, dtype=I8)),
}


@each("words", BAD_CALLS)
def test_bad_calls(words):
    with pytest.raises(RuntimeError, match=re.escape(words)):
        BAD_CALLS[words]()
