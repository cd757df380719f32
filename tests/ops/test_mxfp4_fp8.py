"""MXFP4 weights against fp8 inputs."""

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F32,
    I32,
    U8,
    assert_same,
    check,
    check_out,
    each,
    gemm,
    powers_of_two,
    reference,
    whole,
)
from tests.support.low_bit_inputs import USUAL, count, in_poison, layer, mxfp4, n_major, pinned, values_of


def with_every_code(lowest, highest):
    arguments = mxfp4(1, 256, 256, E4M3)
    arguments["b"].copy_((torch.arange(128)[:, None] + torch.arange(256)) % 256)
    arguments["scale_b"].view(U8).copy_(torch.randint(lowest, highest + 1, (8, 256)))
    return arguments | {"a": torch.eye(256).to(E4M3)}


@each("family", USUAL)
def test_an_identity_times_every_code_gives_the_weights(device, family):
    # Turing multiplies in float16.
    for lowest, highest in [(110, 136)] if family == "sm75" else [(110, 136), (60, 86), (124, 150)]:
        arguments = with_every_code(lowest, highest)
        assert_same(gemm(**arguments, **pinned(family)), values_of(arguments).float())


@each("family", ["sm90", "sm80"])
def test_a_group_far_below_the_largest_stays_far_below(device, family):
    arguments = with_every_code(0, 140)
    arguments["scale_b"].view(U8)[2] = 130
    expected, largest = values_of(arguments), arguments["scale_b"].double().amax(0)
    assert ((gemm(**arguments, **pinned(family)) - expected).abs() <= 6 * 2**-26 * largest).all()


@each("family", USUAL)
def test_any_size_and_either_layout_of_the_scales(device, family):
    for m, n, k in [(1, 8, 2), (5, 72, 34), (3, 16, 130), (70, 208, 1440), (16, 48, 2880)]:
        arguments = mxfp4(m, n, k, E4M3) | {"scale_a": powers_of_two(m, 1)}
        check_out(**arguments, **pinned(family))
        check_out(**n_major(arguments), **pinned(family))


@each("family", USUAL)
def test_inputs_with_block_scales(device, family):
    for m, n, k in [(5, 72, 130), (70, 200, 1440)]:
        check_out(**mxfp4(m, n, k, E4M3), scale_a=in_poison(powers_of_two(m, count(k, 128))), **pinned(family))


@each("family", USUAL)
def test_a_scale_of_nan_spoils_its_own_column_alone(device, family):
    arguments = mxfp4(5, 72, 400, E4M3)
    arguments["scale_b"].view(U8)[7, 33] = 255
    assert check(**arguments, **pinned(family)).isnan().sum() == 5


@each("family", ["sm90", "sm80"])
def test_groups(device, family):
    arguments = mxfp4(1, 136, 416, E4M3, batch=(5,)) | {"a": whole(90, 416, dtype=E4M3), "out_dtype": F32}
    arguments |= {"offsets": torch.tensor([3, 3, 70, 71, 88], dtype=I32), "a_rows": torch.randint(90, (90,))}
    arguments["scale_a"] = powers_of_two(90, 4)
    assert_same(torch_gemm.grouped_gemm(**arguments, plan=family), reference.grouped_gemm(**arguments))


def test_other_short_groups_are_refused():
    with pytest.raises(RuntimeError, match="scale_block is 32, expected 0 or 128, or 32 with scales in float8_e8m0fnu"):
        gemm(**layer(1, 8, 64, "fp4", E4M3, 32, BF16))
