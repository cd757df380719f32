"""bfloat16 weights in 12 bits."""

import pytest
import torch

import torch_gemm
from tests.support import BF16, E4M3, F16, F32, I32, U8, assert_same, check, check_out, each, gemm, reference, whole
from tests.support.low_bit_inputs import ROUTES_OF_16_BITS, USUAL, fp12, gates, in_poison, pinned, random_bytes


def every_code(rows, columns):
    """Each of the 4096 at every place of a pack, as the bytes of `[rows, columns]` values."""
    codes = ((torch.arange(rows)[:, None] + 129 * torch.arange(columns)) % 4096).unflatten(1, (-1, 32))
    low, word, bit = reference.fp12_places(codes.device)
    nibbles = (codes >> 8 & 7) << bit | (codes >> 11) << (bit + 7) % 32
    words = torch.stack([nibbles[..., word == i].sum(-1) for i in range(4)], -1)
    packs = torch.empty(*codes.shape[:2], 48, dtype=U8)
    packs[..., :16], packs[..., low] = words.to(I32).view(U8), (codes & 255).to(U8)
    return packs.flatten(1)


def test_the_reference_reads_the_documented_layout():
    pack = torch.zeros(48, dtype=U8)
    pack[0], pack[16], pack[17], pack[47], pack[15] = 0x0F, 0x80, 1, 0xFF, 0x70
    expected = torch.zeros(32, dtype=torch.float64)
    expected[0], expected[1], expected[31] = 1, 2**-21, 2 - 2**-7
    assert_same(reference.fp12_values(pack), expected)
    pack[12] = 0x08
    assert reference.fp12_values(pack)[31] == -(2 - 2**-7)


@each("route", ROUTES_OF_16_BITS)
def test_an_identity_times_every_code_gives_the_weights(device, route):
    family, dtype = route
    codes = every_code(4096, 256)
    expected = reference.fp12_values(codes)
    assert all(len(column.unique()) == 4095 for column in expected.T[:32])
    assert_same(gemm(torch.eye(256).to(dtype), codes.T, b_format="fp12", **pinned(family)), expected.T.float())


def test_packing_and_unpacking_agree_with_the_reference(device):
    codes = every_code(4096, 64)
    values = torch_gemm.unpack_fp12(codes)
    assert_same(values, reference.fp12_values(codes).float())
    values[:, 0] = 1.5
    repacked, scale = torch_gemm.pack_fp12(values * 2.0**-9)
    assert_same(torch_gemm.unpack_fp12(repacked), values)
    assert (scale == 2.0**-9).all()


@each("seed", range(4))
def test_what_is_kept_exactly_and_how_near_the_rest_is(device, seed):
    torch.manual_seed(seed)
    exponents = torch.randint(-30, 1, (300, 77)) + torch.randint(-135, 126, (300, 1))
    weight = (torch.randn(300, 77).clamp(-3, 3).double() * torch.exp2(exponents.double())).to(BF16)
    weight[0], weight[1, 0] = 0, torch.finfo(BF16).max
    codes, scale = torch_gemm.pack_fp12(weight)
    weight = weight.double()
    errors = (torch_gemm.unpack_fp12(codes)[:, :77].double() * scale.double() - weight).abs()
    largest = weight.abs().amax(1, keepdim=True)
    assert not errors[weight.abs() >= largest * 2**-14].any()
    assert (errors <= largest * 2**-22).all()
    assert errors.any()


def test_wider_floats_are_first_rounded_to_bfloat16():
    for weight in (torch.randn(9, 40), torch.randn(9, 40).half(), torch.randn(40, 9).double().T):
        for packed, expected in zip(*map(torch_gemm.pack_fp12, (weight, weight.to(BF16))), strict=True):
            assert_same(packed, expected)


@each("value", [torch.nan, torch.inf, 3.4e38])
def test_a_weight_that_is_not_finite_is_refused(value):
    with pytest.raises(ValueError, match="tgemm: the weight holds NaN or infinity"):
        torch_gemm.pack_fp12(torch.tensor([[1, value]]))


@each("route", ROUTES_OF_16_BITS)
def test_any_size(device, route):
    family, dtype = route
    for m, n, k in [(1, 1, 1), (5, 72, 33), (3, 8, 95), (70, 200, 1441), (33, 64, 2048)]:
        check_out(**fp12(m, n, k, dtype), **pinned(family))


@each("family", USUAL)
def test_strides_batches_gates_and_splits(device, family):
    arguments = fp12(9, 48, 1100, USUAL[family], batch=(2,))
    for transposed, aligned in [(False, True), (True, False)]:
        check(**arguments | {"b": in_poison(arguments["b"], transposed, aligned)}, **pinned(family))
    check(**arguments, **pinned(family, split_k=3, split_k_mode="batched"))
    check(**arguments, **pinned(family), **gates(48) | {"bias": gates(48)["bias"] * 64})


@each("family", ["sm90", "sm80"])
@each("gathered", [False, True])
def test_groups(device, family, gathered):
    arguments = fp12(1, 136, 330, BF16, batch=(5,))
    arguments |= {"a": whole(90, 330), "offsets": torch.tensor([3, 3, 70, 71, 88], dtype=I32), "out_dtype": F32}
    arguments |= {"a_rows": torch.randint(90, (90,))} if gathered else {}
    assert_same(torch_gemm.grouped_gemm(**arguments, plan=family), reference.grouped_gemm(**arguments))


REFUSALS = {
    "expected float16 or bfloat16": {"a": torch.zeros(1, 32, dtype=E4M3)},
    r"48 \* ceil": {"a": torch.zeros(1, 33, dtype=F16)},
    "scale_block is 32 with b_format 'fp12'": {"scale_block": 32},
    "expected a low-bit weight of integers": {"zero_b": torch.zeros(1, dtype=U8)},
    "a_format is 'fp12'": {"a_format": "fp12"},
}


@each("message", REFUSALS)
def test_a_refusal_names_its_cause(message):
    with pytest.raises(RuntimeError, match=message):
        gemm(**{"a": whole(1, 32), "b": random_bytes(48, 4), "b_format": "fp12"} | REFUSALS[message])
