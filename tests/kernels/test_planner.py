"""What the planner chooses for an H100, and plans as text. No GPU is needed."""

import re

import pytest

import torch_gemm
from tests.support import BF16, E4M3, F32, I8, SPLIT_MODES, TILES, each, explain, menu, meta, tile_hint

ROW_COUNTS = [*range(1, 64, 3), *range(64, 1024, 16), *range(1024, 16385, 64)]
WEIGHTS = [
    (4096, 4096),
    (28672, 4096),
    (4096, 14336),
    (768, 3072),
    (1280, 8192),
    (256, 7168),
    (896, 4864),
    (2048, 8192),
    (1152, 4608),
    (1536, 8960),
    (1280, 5120),
]
SWAPPED_SIDES = [tuple(map(int, hints["tile"].split("x"))) for hints in menu("sm90_swapped_dense")]


def ctas_of(plan, m, n):
    return -(-m // plan.tile[0]) * -(-n // plan.tile[1]) * plan.split_k


def kernel_of(plan):
    """A swapped tile runs in the kernel of the menu's next taller one."""
    if "swap=1" not in str(plan):
        return re.sub(r",(cluster|split_k|tail_split)=\w+", "", str(plan))
    rows, columns, _ = plan.tile
    return min(m for m, n in SWAPPED_SIDES if m >= rows and n == columns), columns, plan.split_k_mode


@each("weight", WEIGHTS)
@each("dtype", [BF16, E4M3, I8])
def test_one_weight_takes_at_most_24_kernels(weight, dtype):
    plans = [explain(m, *weight, dtype) for m in ROW_COUNTS]
    kernels = set(map(kernel_of, plans))
    reduce_kernel = any(plan.split_k_mode == "batched" or "tail_split" in str(plan) for plan in plans)
    assert len(kernels) + reduce_kernel <= 24


@each("tile", TILES)
def test_a_hint_gets_its_tile(tile):
    plan = explain(1000, 1000, 1000, plan=tile_hint(tile, "2x1"), split_k=1)
    assert str(plan) == tile_hint(tile, "2x1") + ",split_k=1"
    assert (plan.family, plan.tile, plan.split_k, plan.split_k_mode) == ("sm90", (*tile[:2], 64), 1, None)


@each("shape", [(1, 4096, 4096), (16, 256, 7168), (256, 256, 32768), (4096, 4096, 4096)])
def test_a_plan_s_text_gives_the_plan_and_holds_at_any_size(shape):
    plan = explain(*shape)
    assert explain(*shape, plan=str(plan)) == plan
    assert explain(3, 8, 8, plan=str(plan)).split_k == 1
    assert explain(9000, 9000, 90000, plan=str(plan)).tile == plan.tile


@each(
    "case",
    [("teams=1,patch=2x1", "schedule=cooperative,cluster=2x1"), ("teams=2,patch=1x2", "schedule=pingpong,cluster=1x2")],
)
def test_the_older_keys_of_plan_text_keep_their_meaning(case):
    plan = explain(4344, 1152, 16960, plan=f"sm90:tile=128x128,{case[0]},split_k=1")
    assert str(plan) == f"sm90:tile=128x128,{case[1]},split_k=1"


def test_a_tile_that_does_not_exist_maps_to_the_nearest():
    assert explain(512, 512, 512, plan="sm90:tile=130x250").tile[:2] == (128, 256)


def test_arguments_overrule_the_text():
    plan = explain(64, 64, 8192, plan="sm90:split_k=16,split_k_mode=batched", split_k_mode="cluster")
    assert (plan.split_k, plan.split_k_mode) == (8, "cluster")


def test_a_split_without_a_mode_finds_a_kernel_for_any_call():
    options = {"layout": "nn", "activation": "swiglu", "out_format": "int4"}
    assert [explain(9, 256, 65536, split_k=splits, **options).split_k for splits in (2, 200)] == [2, 200]


@each("mode", SPLIT_MODES)
def test_a_split_has_the_splits_asked_for_or_as_many_as_k_has(mode):
    # Gated, N-major and 4 bits wide: the call that the fewest tiles can take.
    options = {"layout": "nn", "activation": "swiglu", "out_format": "int4", "split_k": 5, "split_k_mode": mode}
    assert [explain(9, 256, k, **options).split_k for k in (64, 130, 9999 * 8)] == [1, 3, 5]
    assert explain(9, 256, 4096, **options).split_k_mode == mode


@each("shape", [(16, 256, 7168), (128, 128, 65536), (512, 512, 16384)])
def test_a_deep_k_is_split_unless_bits_must_not_depend_on_m(shape):
    assert explain(*shape).split_k > 1
    assert explain(*shape, batch_invariant=True).split_k == 1


@each("shape", [(768, 6144, 4096), (2304, 2048, 8192), (1152, 4096, 8192), (4096, 4096, 4096)])
def test_the_last_wave_is_not_mostly_empty(shape):
    plan = explain(*shape)
    assert "tail_split" in str(plan) or (ctas_of(plan, *shape[:2]) - 1) % 132 >= 66


def test_a_heavy_epilogue_on_a_short_k_hides_behind_the_next_tile():
    assert "schedule=pingpong" in str(explain(16384, 3072, 768, bias=meta(3072), activation="gelu"))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, RuntimeError, "arch is None"),
        ({"arch": "hopper"}, RuntimeError, "arch is 'hopper'"),
        ({"arch": "sm_80", "plan": "sm90"}, RuntimeError, "runs on sm_90 alone"),
        ({"arch": "sm_90", "bias": meta(3, dtype=F32)}, RuntimeError, "bias has shape"),
    ],
)
def test_explain_refuses(arguments, error, words):
    with pytest.raises(error, match=words):
        torch_gemm.explain(meta(8, 8), meta(8, 8), **arguments)
