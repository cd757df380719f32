"""Low-bit weights with every layout, epilogue and split, and with the rest of PyTorch."""

import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    SPLIT_MODES,
    U8,
    as_output,
    assert_same,
    check,
    check_out,
    each,
    gemm,
    needs_gpu,
    powers_of_two,
    reference,
    whole,
)
from tests.support.low_bit_inputs import (
    FORMATS,
    USUAL,
    count,
    gates,
    gptq,
    in_poison,
    layer,
    n_major,
    pinned,
    plain_int4,
    signed_powers,
    weight,
    with_zeros,
)

ops = torch.ops.tgemm

# Layouts and batches


def every_other(tensor, dim):
    bits = tensor.view(U8) if tensor.itemsize == 1 else tensor
    return torch.stack([bits, torch.full_like(bits, 127)], dim).select(dim, 0).view(tensor.dtype)


VIEWS = {
    "row-major": lambda tensor: in_poison(tensor, False),
    "row-major, odd pitch and offset": lambda tensor: in_poison(tensor, False, False),
    "column-major, odd pitch and offset": lambda tensor: in_poison(tensor, True, False),
    "column-major, no gaps": lambda tensor: every_other(tensor.t(), 0).t(),
    "every other row": lambda tensor: every_other(tensor, 1),
    "every other column": lambda tensor: every_other(tensor, 2),
    "one row, expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "one column, expanded": lambda tensor: tensor[:, :1].expand_as(tensor),
}


@each("family", USUAL)
@each("format", ["plain_int8", "gptq", "mxfp4"])
def test_any_strides(device, family, format):
    for m, n, k in [(9, 70, 330), (1, 64, 384)]:
        arguments = FORMATS[format](m, n, k, USUAL[family])
        names = [name for name, value in arguments.items() if torch.is_tensor(value)]
        for view, changed in itertools.product(VIEWS.values(), [*([name] for name in names), names]):
            check(**arguments | {name: view(arguments[name]) for name in changed}, **pinned(family))


@each("route", [("sm90", E4M3), *USUAL.items()])
@each("case", [(0, F32), (16, E4M3), (64, F32), (128, BF16), (384, F16)])
def test_n_major_scales_and_zero_points(device, route, case):
    (family, dtype), (group, scale) = route, case
    group = 128 if dtype == E4M3 and group else group
    for m, n, k in [(1, 16, 2), (9, 80, 400), (37, 208, 2880)]:
        check_out(**n_major(with_zeros(layer(m, n, k, "uint4", dtype, group, scale, (2,)))), **pinned(family))


@each("family", USUAL)
@each("mode", SPLIT_MODES)
def test_n_major_zero_points_of_a_gated_weight_that_is_split(device, family, mode):
    for n in (32, 224, 208):  # the last one's up half starts inside a vector
        arguments = n_major(gptq(9, n, 1160, USUAL[family]), ["zero_b"])
        check_out(**arguments, **gates(n), **pinned(family, split_k=3, split_k_mode=mode))


def test_only_whole_vectors_take_the_n_major_kernel():
    def kernels(n):
        arguments = gptq(9, n, 512, BF16) | pinned("sm90")
        return {torch_gemm.explain(**each, arch="sm_90").compile().cubin for each in (arguments, n_major(arguments))}

    assert [len(kernels(n)) for n in (80, 84)] == [2, 1]


@each("family", USUAL)
def test_the_stride_of_a_dimension_of_one_means_nothing(device, family):
    arguments = gptq(1, 1, 128, USUAL[family])
    for stride in (0, 1, 7):
        strides = {"a": (stride, 1), "b": (1, stride), "scale_b": (stride, stride), "zero_b": (stride, stride)}
        views = {name: arguments[name].as_strided(arguments[name].shape, strides[name]) for name in strides}
        check(**arguments | views, **pinned(family))


@each("family", USUAL)
def test_batches_broadcast(device, family):
    dtype = USUAL[family]
    for of_a, of_b, of_scales in [
        ((3,), (), ()),
        ((), (3,), (3,)),
        ((3,), (3,), ()),
        ((3,), (), (3,)),
        ((2, 1), (1, 3), (2, 3)),
        ((2, 1, 2, 2), (2, 2, 1, 2), (2, 1, 1)),
    ]:
        terms = gptq(1, 72, 400, dtype, of_scales)
        a, b = layer(9, 1, 400, dtype=dtype, batch=of_a)["a"], gptq(1, 72, 400, dtype, of_b)["b"]
        check(**terms | {"a": a, "b": b}, **pinned(family))


@each("family", USUAL)
def test_vectors(device, family):
    arguments = gptq(5, 72, 400, USUAL[family])
    assert check(**arguments | {"a": arguments["a"][0]}, **pinned(family)).shape == (72,)
    arguments = gptq(5, 1, 400, USUAL[family])
    assert check(**arguments | {"b": arguments["b"][:, 0]}, **pinned(family)).shape == (5,)


@each("family", USUAL)
def test_empty_sizes(device, family):
    for batch, m, n, k in [((), 0, 8, 256), ((), 3, 0, 256), ((), 3, 8, 0), ((0,), 3, 8, 256)]:
        terms = {"c": whole(m, n), "bias": whole(n), "beta": 2}
        check(**gptq(m, n, k, USUAL[family], batch), **terms, **pinned(family))


@needs_gpu
@each("family", ["sm90", "sm80"])
def test_a_weight_with_offsets_above_2_to_the_31(family):
    arguments = plain_int4(3, 70, 256, BF16)
    far_apart = torch.empty(70, 1 << 25, dtype=U8)[:, :128].t()
    check(**arguments | {"b": far_apart.copy_(arguments["b"])}, **pinned(family))


# The epilogue and the other ops


@each("route", [("sm90", E4M3), *USUAL.items()])
def test_every_term_of_the_epilogue(device, route):
    family, dtype = route
    for m, n, k in [(1, 8, 2), (37, 201, 400)]:
        terms = {"c": whole(2, m, n), "bias": whole(n, dtype=F32), "scale_a": powers_of_two(m, 1)}
        terms |= {"scale_b2": powers_of_two(n), "alpha": 0.5, "beta": -2, "activation": "relu"}
        for transposed, aligned in [(False, True), (True, False)]:
            arguments = gptq(m, n, k, dtype, (2,)) | terms | pinned(family, out_dtype=None)
            check_out(**arguments, transposed=transposed, aligned=aligned)


@each("case", [("sm90", I8), ("sm90", E4M3), ("sm90", "int4"), ("sm80", I8), ("sm75", "uint4"), ("simt", F64)])
def test_other_outputs(device, case):
    family, out = case
    for n in (1, 17, 160):
        terms = pinned(family, out_dtype=None) | {"out_scale": 8 * powers_of_two(n)} | as_output(out)
        check_out(**plain_int4(37, n, 400, USUAL[family]), **terms)


@each("family", ["sm90", "sm80"])
def test_out_may_be_c_but_no_part_of_the_weight(device, family):
    arguments = gptq(8, 72, 400, BF16) | pinned(family)
    c = whole(8, 72, dtype=F32)
    expected = reference.gemm(**arguments, c=c)
    torch_gemm.gemm(**arguments, c=c, out=c)
    assert_same(c, expected)
    for name, inside in {"zero_b": c.view(U8)[:4, :72], "scale_b2": c[0]}.items():
        with pytest.raises(RuntimeError, match=name):
            torch_gemm.gemm(**arguments | {name: inside}, out=c)
    assert_same(c, expected)


@each("family", USUAL)
@each("format", ["gptq", "nvfp4"])
def test_a_gate_meets_its_own_up_column(device, family, format):
    for m, n, k in [(1, 2, 2), (9, 70, 130), (37, 400, 400)]:
        second = {"scale_b2": powers_of_two(n)} if format == "nvfp4" else {}
        check_out(**FORMATS[format](m, n, k, USUAL[family]) | second, **gates(n), **pinned(family))


@each("family", ["sm90", "sm80"])
def test_blocks_of_scales_run_over_the_joined_gate_and_up(device, family):
    for n in (400, 512):
        blocks = {"scale_b": signed_powers(4, count(n, 128), dtype=F32)}
        check_out(**layer(9, n, 400, E4M3) | blocks, **gates(n), **pinned(family))


@each("activation", ["gelu_tanh", "geglu"])
def test_activations_that_are_not_exact(device, activation):
    arguments = plain_int4(37, 200, 400, BF16) | pinned("sm90", activation=activation, alpha=2**-6)
    torch.testing.assert_close(gemm(**arguments), reference.gemm(**arguments), rtol=1e-4, atol=1e-4)


@each("route", [("sm90", E4M3), *USUAL.items()])
@each("gated", [False, True])
def test_gemm_quant(device, route, gated):
    family, dtype = route
    for m, n, k in [(1, 2, 2), (37, 600, 400)]:
        arguments = plain_int4(m, n, k, dtype) | (gates(n) if gated else {}) | pinned(family, out_dtype=E4M3)
        for actual, wanted in zip(ops.gemm_quant(**arguments), reference.gemm_quant(**arguments), strict=True):
            assert_same(actual, wanted)


# Splits


@each("route", [("sm90", E4M3), *USUAL.items()])
@each("mode", SPLIT_MODES)
def test_every_split_mode(device, route, mode):
    family, dtype = route
    for splits, k in [(2, 514), (3, 1160), (8, 4304), (8, 130)]:
        terms = {"bias": whole(72), "activation": "relu"} | pinned(family, split_k=splits, split_k_mode=mode)
        check_out(**gptq(37, 72, k, dtype, (2,)), **terms)


@each("family", ["sm90", "sm80"])
@each("group", [16, 384])
def test_a_split_may_begin_inside_a_group(device, family, group):
    for splits in (2, 3, 5, 7):
        arguments = layer(9, 72, 2880, "fp4", BF16, group, E4M3) | {"scale_b2": powers_of_two(72)}
        check_out(**arguments, **gates(72) | {"alpha": 0.25}, **pinned(family, split_k=splits, split_k_mode="cluster"))


@each("dtype", [BF16, E4M3])
def test_a_split_last_wave(device, dtype):
    for splits, (m, n, k) in [(2, (130, 9000, 1160)), (6, (300, 6008, 3200))]:
        arguments = gptq(m, n, k, dtype) | {
            "bias": whole(n),
            "plan": f"sm90:tile=128x128,split_k=1,tail_split={splits}",
        }
        assert "tail_split" in str(torch_gemm.explain(**arguments, arch="sm_90"))
        if device == "cuda":
            check_out(**arguments)


@needs_gpu
@each("case", [("sm90", BF16, None), ("sm90", E4M3, None), ("sm90", BF16, 3), ("sm80", BF16, None)])
def test_batch_invariance(case):
    family, dtype, splits = case
    arguments = weight("int4", 1536, 4304) | {"plan": family, "split_k": splits, "batch_invariant": True}
    arguments["scale_b"].uniform_(0.5, 1.5)
    a = torch.randn(1500, 4304).to(dtype)
    everything = gemm(a, **arguments, out_dtype=F32)
    for first, rows in [(0, 1), (777, 1), (5, 16), (1001, 50), (300, 260)]:
        assert_same(gemm(a[first : first + rows], **arguments, out_dtype=F32), everything[first : first + rows])
    assert_same(gemm(a.view(3, 500, -1), **arguments, out_dtype=F32).flatten(0, 1), everything)


@needs_gpu
def test_the_planner_s_own_choices():
    for m, n, k in [
        (1, 24576, 496),
        (16, 4096, 4096),
        (33, 255, 514),
        (7, 50257, 768),
        (256, 4096, 14336),
        (4100, 3420, 1280),
    ]:
        check(**plain_int4(m, n, k, BF16))


# With the rest of PyTorch


@needs_gpu
@each("family", USUAL)
@each("format", ["plain_int4", "plain_int8"])
def test_no_call_writes_a_dequantised_weight(family, format):
    arguments = FORMATS[format](16, 4096, 4096, USUAL[family]) | pinned(family)
    size = arguments["b"].nbytes
    # A weight that cannot be read where it lies is copied, in its own bits.
    for b, allowed in [(arguments["b"], size // 4), (in_poison(arguments["b"], False, False), size * 5 // 4)]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gemm(**arguments | {"b": b})
        assert torch.cuda.max_memory_allocated() - before < allowed


@each("op", ["gemm", "gemm_out", "gemm_quant"])
def test_opcheck(device, op):
    arguments = gptq(9, 72, 400, BF16) | {"scale_b2": powers_of_two(1), "plan": "sm90:tile=32x64", "split_k": 1}
    tensors = ([whole(9, 72)] if op == "gemm_out" else []) + [arguments.pop("a"), arguments.pop("b")]
    # The check of the schema compares tensors with allclose, which takes no fp8.
    arguments |= {"out_dtype": I8} if op == "gemm_quant" else {}
    assert set(torch.library.opcheck(getattr(ops, op).default, tuple(tensors), arguments).values()) == {"SUCCESS"}


def test_one_graph_serves_every_m(device):
    arguments = gptq(1, 72, 400, BF16) | pinned("sm90")
    del arguments["a"]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: torch_gemm.gemm(x, **arguments), backend=counter, fullgraph=True, dynamic=True)
    for m in (5, 2, 129):
        a = whole(m, 400)
        assert_same(compiled(a), reference.gemm(a, **arguments))
    assert counter.frame_count == 1


def test_autocast_casts_the_inputs_alone(device):
    arguments = plain_int4(9, 72, 400, BF16) | pinned("sm90")
    with torch.autocast(device, BF16):
        assert_same(gemm(**arguments | {"a": arguments["a"].float()}), reference.gemm(**arguments))


@each("dtype", [BF16, F16, E4M3])
def test_meta_gives_the_real_result_s_shape_and_type(dtype):
    arguments = gptq(5, 70, 400, dtype, (2,)) | {"activation": "swiglu"}
    on_meta = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in arguments.items()}
    real, fake = gemm(**arguments), gemm(**on_meta)
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)
    assert (real.shape, real.dtype) == ((2, 5, 35), BF16 if dtype == E4M3 else dtype)
