"""Every family compiles cleanly for every GPU that it serves, and each GPU gets its own. No GPU is needed."""

import re

import pytest

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    I32,
    MULTISTAGE_TILES,
    SMALL_MATRIX_TILE,
    U8,
    assert_clean,
    each,
    explain,
    finish,
    fits,
    machine_code,
    meta,
    start_python,
    tf32,
)

SIZE = 4096
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
OPERANDS = {"f64": F64, "f32": F32, "f16": F16, "bf16": BF16, "fp8": E4M3, "int8": I8, "int4": U8}

# (family, operands): the oldest architecture above that it serves, and an instruction in its code for that one.
INSTRUCTIONS = {
    ("simt", "f64"): (75, "DFMA"),
    ("simt", "f32"): (75, "FFMA"),
    ("simt", "bf16"): (75, "FFMA"),
    ("simt", "fp8"): (75, "FFMA"),
    ("simt", "int4"): (75, "IMAD"),
    ("dp4a", "int8"): (75, "IDP.4A.S8.S8"),
    ("wmma", "f16"): (75, "HMMA.1688.F32"),
    ("wmma", "int8"): (75, "IMMA.8816.S8.S8"),
    ("sm70", "f16"): (75, "HMMA.884.F32"),
    ("sm75", "f16"): (75, "HMMA.1688.F32"),
    ("sm75", "int8"): (75, "IMMA.8816.S8.S8"),
    ("sm75", "int4"): (75, "IMMA.8832.S4.S4"),
    ("sm80", "f64"): (80, "DMMA.884"),
    ("sm80", "f32"): (80, "HMMA.1688.F32.TF32"),
    ("sm80", "f16"): (80, "HMMA.16816.F32"),
    ("sm80", "bf16"): (80, "HMMA.16816.F32.BF16"),
    ("sm80", "int8"): (80, "IMMA.16832.S8.S8"),
    ("sm80", "int4"): (80, "IMMA.16864.S4.S4"),
    ("sm80", "fp8"): (89, "QMMA.16832.F32.E4M3.E4M3"),
    ("sm90", "f32"): (90, "HGMMA.64x256x8.F32.TF32"),
    ("sm90", "bf16"): (90, "HGMMA.64x256x16.F32.BF16"),
}
LOADS = {"sm75": ["LDSM"], "sm80": ["LDGSTS"], "sm90": ["UTMALDG"]}
SERVED = [
    (*kind, architecture)
    for kind, (oldest, _) in INSTRUCTIONS.items()
    for architecture in SHARED_KIB
    if architecture == oldest or (architecture > oldest and kind[0] != "sm90")
]


def plan_on(architecture, operands, m=SIZE, n=SIZE, k=SIZE, **arguments):
    formats = {"a_format": "int4", "b_format": "int4"} if operands == "int4" else {}
    return explain(m, n, k, OPERANDS[operands], arch=f"sm_{architecture}", **formats, **arguments)


def compiled(family, operands, architecture, tile="128x256", split_k=1, **arguments):
    with tf32():
        plan = plan_on(architecture, operands, plan=f"{family}:tile={tile}", split_k=split_k, **arguments)
        kernel = assert_clean(plan)
    assert plan.family == family
    assert 0 < kernel.shared_bytes <= (SHARED_KIB | {110: 227})[architecture] * 1024
    return kernel


@pytest.mark.exhaustive
@each("case", SERVED)
def test_the_largest_tile_on_every_architecture(case):
    compiled(*case, bias=meta(SIZE), activation="gelu", out_dtype=BF16)


@each("kind", INSTRUCTIONS)
@pytest.mark.exhaustive
def test_a_family_holds_the_instructions_that_it_is_named_for(kind, tmp_path):
    architecture, instruction = INSTRUCTIONS[kind]
    code = machine_code(compiled(*kind, architecture), tmp_path)
    assert all(code.count(name) >= 1 for name in LOADS.get(kind[0], []))
    assert code.count(instruction) >= 4
    assert bool(re.search(r"[HIDQ]G?MMA", code)) == (kind[0] not in ("simt", "dp4a"))


@pytest.mark.exhaustive
@each("case", [("simt", "f32", 86), ("sm75", "f16", 75), ("sm80", "int8", 80), ("sm80", "f64", 80)])
def test_every_tile(case):
    family, operands, architecture = case
    gated = {"c": meta(SIZE, SIZE), "activation": "swiglu", "out_dtype": E4M3}
    call = {"dtype": OPERANDS[operands], "arch": f"sm_{architecture}", **gated}
    tiles = [tile for tile in MULTISTAGE_TILES if fits(f"{family}:tile={tile}", **call)]
    for_low_bits_alone = {"64x256", "64x192", "16x128"}
    assert set(MULTISTAGE_TILES) - for_low_bits_alone - set(tiles) <= {"128x256", SMALL_MATRIX_TILE}
    for tile in tiles:
        compiled(*case, tile, **gated)


@pytest.mark.exhaustive
@each("case", [("simt", "f32", 75), ("sm75", "f16", 75), ("sm80", "bf16", 89)])
@each("layout", ["tn", "nt"])
@each("size", [SIZE, SIZE + 2])
def test_every_layout_and_alignment(case, layout, size):
    compiled(*case, "128x128", layout=layout, m=size, n=size, k=size)


@pytest.mark.exhaustive
@each("case", [("dp4a", "int8", 75), ("sm75", "int8", 75), ("sm80", "int8", 86)])
@each("split", [{}, {"split_k": 4, "split_k_mode": "serial"}, {"split_k": 4, "split_k_mode": "batched"}])
def test_every_term_and_split_mode(case, split):
    rows, columns, zero = meta(SIZE, 1, dtype=F32), meta(SIZE, dtype=F32), meta(dtype=I32)
    terms = {"c": meta(SIZE, SIZE), "bias": columns, "scale_a": rows, "scale_b": columns, "out_scale": rows}
    compiled(*case, **terms, zero_a=zero, out_zero=zero, activation="gelu", out_dtype=I8, **split)


@pytest.mark.exhaustive
@each("case", [("simt", "fp8", 80), ("sm75", "int8", 75), ("sm80", "int8", 80), ("sm80", "fp8", 89)])
@each("quantized", [{}, {"block_quantized": True, "activation": "swiglu"}])
def test_block_scales(case, quantized):
    compiled(*case, scale_a=meta(SIZE, 32), scale_b=meta(32, 32), scale_block=128, **quantized)


@pytest.mark.exhaustive
@each("architecture", [90, 100, 110])
@each("tile", MULTISTAGE_TILES[:3])
def test_emulated_fp8_does_not_spill(architecture, tile):
    compiled("sm80", "fp8", architecture, tile, fast_accum=True)


@each("architecture", [75, 86, 89, 120])
def test_two_ctas_that_are_planned_for_one_sm_fit_beside_the_driver_s_share(architecture):
    """Such a kernel gives up stages or depth for the second CTA, which would be for nothing."""
    reserved = 1024 if architecture >= 80 else 0
    whole_sm = SHARED_KIB[architecture] * 1024 + reserved
    family = "sm80" if architecture >= 80 else "sm75"
    kernel = compiled(family, "int8", architecture, "64x128", bias=meta(SIZE), scale_b=meta(SIZE), scale_a=meta(SIZE))
    assert 2 * (kernel.shared_bytes + reserved) <= whole_sm


FALLS = """
import torch, warnings, tests.support as support
warnings.simplefilter("always")
support.explain(8, 8, 8, torch.bfloat16, arch="sm_75", plan="simt")
support.explain(8, 8, 8, torch.float32, arch="sm_75")
print("asked for", flush=True, file=__import__("sys").stderr)
for m in (8, 800):
    support.explain(m, 8, 8, torch.bfloat16, arch="sm_75")
"""


def test_a_fall_to_simt_that_nobody_asked_for_warns_once_with_the_remedy():
    before, after = finish(start_python(FALLS))[1].split("asked for")
    assert "tgemm" not in before
    assert after.count("no tensor cores for bfloat16") == after.count("Use float16") == 1


# For f64, f32, f16, bf16, fp8, int8 and int4.
CHOICES = {
    61: "simt simt simt simt simt dp4a simt",
    70: "simt simt sm70 simt simt dp4a simt",
    72: "simt simt sm70 simt simt wmma simt",
    75: "simt simt sm75 simt sm75 sm75 sm75",
    80: "sm80 simt sm80 sm80 sm80 sm80 sm80",
    89: "sm80 simt sm80 sm80 sm80 sm80 sm80",
    90: "sm80 sm90 sm90 sm90 sm90 sm90 sm80",
    120: "sm80 simt sm80 sm80 sm80 sm80 sm80",
}


@each("architecture", CHOICES)
def test_each_gpu_gets_its_fastest_family(architecture):
    assert " ".join(plan_on(architecture, operands).family for operands in OPERANDS) == CHOICES[architecture]


@each("architecture", CHOICES)
def test_every_call_has_a_plan(architecture):
    for operands in OPERANDS:
        for options in ({}, {"split_k": 1}, {"split_k": 7, "split_k_mode": "serial"}, {"batch_invariant": True}):
            gated = {"activation": "swiglu", "block_quantized": True, "layout": "tn"}
            assert plan_on(architecture, operands, m=10, n=250, **gated, **options).split_k >= 1


def test_tf32_follows_pytorch_s_setting():
    with tf32():
        assert [plan_on(architecture, "f32").family for architecture in (75, 86, 90)] == ["simt", "sm80", "sm90"]
    with pytest.raises(RuntimeError, match="TF32"):
        plan_on(90, "f32", plan="sm80")


def test_few_rows_slice_k_among_warps_unless_bits_must_not_depend_on_m():
    assert "slices=1" not in str(plan_on(80, "f16", m=8, n=2048))
    assert "slices=1" in str(plan_on(80, "f16", m=8, n=2048, batch_invariant=True))


def test_a_split_fills_the_gpu_that_it_is_for():
    assert plan_on(87, "f16", 512, 512, 65536).split_k < plan_on(80, "f16", 512, 512, 65536).split_k


@each("architecture", [75, 80])
def test_one_weight_takes_at_most_20_kernels(architecture):
    plans = [plan_on(architecture, "f16", m) for m in (*range(1, 512, 5), *range(512, 16385, 128))]
    assert len({(plan.tile, plan.split_k_mode) for plan in plans}) < 20


def test_a_cluster_is_refused_as_an_argument_and_mapped_as_a_hint():
    with pytest.raises(RuntimeError, match="clusters need sm_90"):
        plan_on(80, "f16", split_k=2, split_k_mode="cluster")
    assert plan_on(80, "f16", plan="sm80:split_k=2,split_k_mode=cluster").split_k_mode == "batched"


@each(
    "case", [(75, "f16", "sm80", "from sm_80 on"), (70, "fp8", "sm75", "from sm_75 on"), (70, "int8", "wmma", "sm_72")]
)
def test_a_family_that_the_gpu_lacks_is_an_error(case):
    architecture, operands, family, words = case
    with pytest.raises(RuntimeError, match=words):
        plan_on(architecture, operands, plan=family)


def test_hopper_s_family_refuses_interleaved_tensors():
    with pytest.raises(RuntimeError, match="takes no interleaved"):
        torch_gemm.explain(meta(2, 8, 32, dtype=I8), meta(2, 32, 32, dtype=I8), "sm_90", interleave=32, plan="sm90")


@each("case", [(35, "CUDA 12"), (990, "a newer CUDA")])
def test_an_architecture_that_nvrtc_lacks_says_what_to_install(case):
    with pytest.raises(RuntimeError, match=f"cannot compile for sm_{case[0]}. Install a PyTorch .* {case[1]}"):
        plan_on(case[0], "f32").compile()
