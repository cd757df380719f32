"""Checks that every rank of test_distributed.py's two runs. Each compares a sharded result with the whole one."""

import copy
import functools
import itertools
import json
import os
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.debug import CommDebugMode

import torch_gemm
from tests.support import BF16, E4M3, F32, I8, I32, U8, assert_same, gemm, powers_of_two, whole
from tests.support.publishers import act_order_layer
from tests.support.small_models import (
    LOW_BIT,
    PRECISIONS,
    GatedMlp,
    assert_near,
    logits,
    mixture,
    ops_in,
    plain_mlp,
    rows,
    tokens,
    transformer,
)
from torch_gemm import calibrate, convert, distributed
from torch_gemm.tuning.rehearsal import calls_of
from torch_gemm.tuning.warmup import runs_of

RANKS = 2
PLACEMENTS = [Replicate(), Shard(0), Shard(1)]
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def placed(mesh, value, placement=PLACEMENTS[0]):
    is_tensor = isinstance(value, torch.Tensor)
    return distribute_tensor(value, mesh, [placement], src_data_rank=None) if is_tensor else value


def gathered(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.view(U8).full_tensor().view(tensor.dtype) if tensor.element_size() == 1 else tensor.full_tensor()


def compare_every_placement(mesh, a, b, **arguments):
    expected = gemm(a, b, **arguments)
    others = {name: placed(mesh, value) for name, value in arguments.items()}
    for of_a, of_b in itertools.product(map(Shard, range(a.dim())), map(Shard, range(b.dim()))):
        for pair in ((of_a, of_b), (of_a, Replicate()), (Replicate(), of_b)):
            assert_same(gathered(gemm(placed(mesh, a, pair[0]), placed(mesh, b, pair[1]), **others)), expected)


@check
def float_operands_in_every_placement(mesh):
    compare_every_placement(mesh, whole(7, 33), whole(33, 10), c=whole(7, 10), bias=whole(10), activation="relu")
    compare_every_placement(mesh, whole(3, 4, 8), whole(3, 8, 6), c=whole(6), alpha=2, beta=3, activation="swiglu")
    compare_every_placement(mesh, whole(8), whole(8, 6), bias=whole(6))
    compare_every_placement(mesh, whole(1, 8), whole(2, 8, 1))


@check
def integer_operands_in_every_placement(mesh):
    a, b = whole(6, 33, dtype=I8), whole(33, 6, dtype=I8)
    scales = {"scale_a": powers_of_two(6), "scale_b": powers_of_two(6), "out_scale": powers_of_two(6, 1)}
    zeros = {"zero_a": whole(6, dtype=I32), "b_sums": b.sum(0, dtype=I32), "out_zero": whole(1, dtype=I32)}
    compare_every_placement(mesh, a, b, **scales, **zeros, out_dtype=I8)
    compare_every_placement(mesh, a, b, bias=whole(6, dtype=I32), alpha=3)
    compare_every_placement(mesh, a, b, out_format="int4")


@check
def block_scales_in_every_placement(mesh):
    for k, n in ((512, 256), (512, 320), (400, 384), (100, 130)):
        scales = {"scale_a": powers_of_two(5, -(-k // 128)), "scale_b": powers_of_two(-(-k // 128), -(-n // 128))}
        compare_every_placement(mesh, whole(5, k, dtype=E4M3), whole(k, n, dtype=E4M3), **scales, scale_block=128)


@check
def low_bit_weights_in_every_placement(mesh):
    for k, size in ((256, 32), (256, 128), (160, 32), (72, 0), (70, 0)):
        groups, packed = -(-k // size) if size else 1, torch.randint(256, (k // 2, 6), dtype=U8)
        scales = {"scale_b": powers_of_two(groups, 6), "scale_b2": powers_of_two(6), "scale_block": size}
        zeros = {"zero_b": whole(groups, 6, dtype=I8)}
        compare_every_placement(mesh, whole(5, k), packed, b_format="int4", **scales, **zeros, bias=whole(6))
        compare_every_placement(mesh, whole(5, k), whole(k, 6, dtype=I8), **scales, **zeros, activation="swiglu")
        compare_every_placement(mesh, whole(5, k), packed, b_format="fp4", **scales)
    scales = {"scale_a": powers_of_two(5, 1), "scale_b": powers_of_two(4, 6), "scale_block": 128}
    compare_every_placement(mesh, whole(5, 512, dtype=E4M3), whole(256, 6, dtype=U8), b_format="int4", **scales)
    tiles = {"scale_b": powers_of_two(2, 3), "zero_b": whole(2, 3, dtype=I8), "scale_block": 128}
    compare_every_placement(mesh, whole(5, 256), whole(256, 320, dtype=I8), **tiles)


@check
def sums_are_reduced_before_the_epilogue_and_the_rounding(mesh):
    # The ranks' sums are 257, which bfloat16 lacks, and -256.
    a, b = torch.tensor([[256, 1, -256, 0]], dtype=BF16), torch.ones(4, 1, dtype=BF16)
    operands = placed(mesh, a, Shard(1)), placed(mesh, b, Shard(0))
    result = gemm(*operands, bias=placed(mesh, torch.tensor([2.0])), activation="relu")
    assert result.placements == (Replicate(),)
    assert result.to_local().item() == 3


@check
def quantising_gives_the_same_bits(mesh):
    cases = itertools.product((512, 400, 100), ("tensor", "row", "block", "tile"), PLACEMENTS)
    for width, granularity, placement in cases:
        x = rows(5, width=width)
        results = torch_gemm.quantize(placed(mesh, x, placement), E4M3, granularity)
        for actual, expected in zip(results, torch_gemm.quantize(x, E4M3, granularity), strict=True):
            assert_same(gathered(actual), expected)
    a, b = whole(6, 32), whole(32, 256)
    for placement in PLACEMENTS:
        results = torch_gemm.gemm_quant(placed(mesh, a), placed(mesh, b, placement))
        for actual, expected in zip(results, torch_gemm.gemm_quant(a, b), strict=True):
            assert_same(gathered(actual), expected)


@check
def a_bad_call_gets_the_usual_message(mesh):
    with pytest.raises(RuntimeError, match="b is a plain tensor among DTensors"):
        gemm(placed(mesh, whole(4, 8)), whole(8, 6))
    with pytest.raises(RuntimeError, match=r"tgemm: bias .*\[5\]"):
        gemm(placed(mesh, whole(4, 8)), placed(mesh, whole(8, 6), Shard(1)), bias=placed(mesh, whole(5)))


def sharded(model, mesh, first="gate_up_proj", second="down_proj", styles=distributed):
    plan = {first: styles.ColwiseParallel(), second: styles.RowwiseParallel()}
    return parallel.parallelize_module(copy.deepcopy(model), mesh, plan)


def stored_values(model, name):
    return model.get_submodule(name).stored()[1].values


@check
def an_mlp_keeps_half_its_weights_and_gathers_nothing(mesh):
    for precision, names, count in itertools.product(PRECISIONS, [("gate_up_proj", "down_proj"), ("0", "3")], [5, 20]):
        model, x = convert((plain_mlp if "0" in names else GatedMlp)(hidden=512), precision), rows(2, count)
        parts = sharded(model, mesh, *names)
        with CommDebugMode() as collectives:
            result = parts(x)
        assert_near(result, model(x))
        for name in names:
            assert 2 * stored_values(parts, name).to_local().numel() == stored_values(model, name).numel()
        # A scale for a whole row needs its largest value from every rank. Few rows have no scales.
        counts = {str(op): calls for op, calls in collectives.get_comm_counts().items()}
        assert counts == {"c10d_functional.all_reduce": 2 if precision in ("fp8", "int8") and count == 20 else 1}


@check
def a_low_bit_mlp_keeps_half_its_bytes_and_gathers_nothing(mesh):
    for precision, names, count in itertools.product(LOW_BIT, [("gate_up_proj", "down_proj"), ("0", "3")], [5, 20]):
        make, x = functools.partial(plain_mlp if "0" in names else GatedMlp, hidden=512), rows(2, count)
        model, other = convert(make(), precision), convert(make(), precision)
        parts, other_parts = sharded(model, mesh, *names), sharded(other, mesh, *names)
        with CommDebugMode() as collectives:
            result = copy.deepcopy(parts)(x)  # the mode leaves hooks behind
        assert_near(result, model(x))
        counts = {str(op): calls for op, calls in collectives.get_comm_counts().items()}
        assert counts == {"c10d_functional.all_reduce": 2 if precision.endswith("_fp8") and count == 20 else 1}
        for name in names:
            assert 2 * stored_values(parts, name).to_local().numel() == stored_values(model, name).numel()
        other.load_state_dict({name: gathered(tensor) for name, tensor in parts.state_dict().items()})
        assert_same(other(x), model(x))
        other_parts.load_state_dict(parts.state_dict())
        assert_same(other_parts(x), parts(x))
        assert calls_of(runs_of(parts))


@check
def zero_points_an_order_of_inputs_and_shards_that_end_inside_a_group(mesh):
    for first in (act_order_layer(256, 256), act_order_layer(512, 256, activation="swiglu")):
        model, x = torch.nn.Sequential(first, act_order_layer(64, 256)), rows(5)
        assert_near(sharded(model, mesh, "0", "1")(x), model(x))
    model = convert(GatedMlp(hidden=384), "int4_weight")
    with pytest.warns(UserWarning, match="each call gathers the operands"):
        assert_near(sharded(model, mesh)(x), model(x))
    finer = convert(GatedMlp(hidden=384), "int4_weight", group_size=32)
    with pytest.raises(RuntimeError, match="Load it before sharding"):
        sharded(model, mesh).load_state_dict(sharded(finer, mesh).state_dict())


@check
def shards_may_end_inside_a_block_of_scales(mesh):
    for hidden in (320, 384):
        model, x = convert(GatedMlp(hidden=hidden), "fp8_block"), rows(5)
        with pytest.warns(UserWarning, match="each call gathers the operands"):
            assert_near(sharded(model, mesh)(x), model(x))


@check
def pytorchs_own_styles_serve_too(mesh):
    for precision in (None, "int8"):
        model, x = convert(plain_mlp(), precision), rows(5)
        assert_near(sharded(model, mesh, "0", "3", styles=parallel)(x), model(x), precision)


@check
def a_calibrated_mlp_and_conv1d(mesh):
    model, x = calibrate(convert(GatedMlp(), "int8"), [rows(64)]), rows(5)
    assert_near(sharded(model, mesh)(x), model(x), "int8")
    other = sharded(convert(GatedMlp(), "int8"), mesh)
    other.load_state_dict(sharded(model, mesh).state_dict())
    assert_near(other(x), model(x), "int8")
    for precision in (None, "fp8"):
        model, x = convert(transformer("gpt2"), precision).transformer.h[0].mlp, rows(5, width=128)
        assert_near(sharded(model, mesh, "c_fc", "c_proj")(x), model(x))


@check
def a_whole_llama(mesh):
    for precision in PRECISIONS:
        model = convert(transformer(dtype=F32, intermediate_size=256, head_dim=64, num_hidden_layers=1), precision)
        plan = {f"model.layers.*.*.{name}_proj": distributed.ColwiseParallel() for name in ("q", "k", "v", "gate_up")}
        plan |= {f"model.layers.*.*.{name}_proj": distributed.RowwiseParallel() for name in ("o", "down")}
        expected = logits(model, ids := tokens())
        parallel.parallelize_module(model, mesh, plan)
        assert isinstance(stored_values(model, "model.layers.0.self_attn.k_proj"), DTensor)
        assert_near(logits(model, ids), expected)


@check
def a_gathered_state_dict_loads_into_a_whole_model(mesh):
    for precision, hidden in itertools.product(PRECISIONS, (512, 384)):
        model, other = (convert(GatedMlp(hidden=hidden), precision) for _ in range(2))
        other.load_state_dict({name: gathered(tensor) for name, tensor in sharded(model, mesh).state_dict().items()})
        assert_same(other(x := rows(5)), model(x))
        parts = sharded(convert(GatedMlp(hidden=hidden), precision), mesh)
        parts.load_state_dict(sharded(model, mesh).state_dict())
        assert_near(parts(x), model(x))


@check
def a_sharded_mlp_compiles_to_one_graph(mesh):
    for precision in (None, "int8", "fp8_block", "int4_weight"):
        torch._dynamo.reset()
        parts, x = sharded(convert(GatedMlp(hidden=512), precision), mesh), rows(5)
        with torch.no_grad():
            assert_same(torch.compile(parts, backend="aot_eager", fullgraph=True)(x), parts(x))


@check
def an_epilogue_s_tensors_are_sharded_with_the_product(mesh):
    a, b, x = whole(8, 32), whole(32, 16), whole(8, 16)
    for function in (lambda y, x: y.relu() * x, lambda y, x: (y + x)[..., ::2] * y[..., 1::2]):
        expected = torch_gemm.gemm(a, b, epilogue=function, epilogue_args=(x,))
        for of_a, of_b in itertools.product(PLACEMENTS, repeat=2):
            parts = [distribute_tensor(each, mesh, [how]) for each, how in ((a, of_a), (b, of_b), (x, Shard(0)))]
            assert_same(torch_gemm.gemm(*parts[:2], epilogue=function, epilogue_args=parts[2:]).full_tensor(), expected)


@check
def warmup_sees_the_local_calls(mesh):
    parts = sharded(convert(GatedMlp(hidden=512)), mesh)
    calls = calls_of(runs_of(parts))
    assert [str(call.op) for call in calls] == ["tgemm.gemm.default"] * 2 + ["tgemm.reduce.default"]
    assert [call.for_two["b"].shape for call in calls[:2]] == [(256, 512), (256, 256)]


@check
def experts_on_two_ranks_give_the_whole_model_s_result(mesh):
    """By transformers' own expert parallelism, which marks another rank's experts with an id past the last."""
    folder = Path(os.environ["STORE"]).with_name("experts")
    whole_model, ids = mixture("qwen3_moe"), tokens()
    whole_model.save_pretrained(folder)
    dist.barrier()

    def spread(**options):
        config = transformers.distributed.DistributedConfig(tp_size=RANKS, enable_expert_parallel=True)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **options)

    def only_experts(path, _):
        return path.endswith("experts")

    torch.testing.assert_close(logits(spread(experts_implementation="tgemm"), ids), logits(whole_model, ids))
    for precision in (None, "fp8", "int4_weight"):
        parts, one = (convert(each, precision, filter=only_experts) for each in (spread(), copy.deepcopy(whole_model)))
        assert len(parts.model.layers[0].mlp.experts.dequantized()[0]) == 4 // RANKS
        assert ops_in(parts, ids).count("_experts") == 2
        assert_near(logits(parts, ids), logits(one, ids))


def main(rank, store):
    """Prints each check's failure, or null."""
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    mesh, failures = init_device_mesh("cpu", (RANKS,)), {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            failures[name] = function(mesh)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))
    dist.destroy_process_group()
