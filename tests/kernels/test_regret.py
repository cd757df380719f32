"""The planner against the stored times of its candidates, and the tools that store them. No GPU is needed."""

import math
import random
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gemm
from benchmarks.harness.cases import EXTRAS, SUITE, Shape
from benchmarks.harness.stacks import route
from benchmarks.planner.draw import DENSE, draw, products_in
from benchmarks.planner.fit import CONSTANT, fit
from benchmarks.planner.sampler import MOST_CANDIDATES, worth_timing
from benchmarks.planner.samples import COSTS, Regret, Sample, SampleFile, choices
from benchmarks.planner.stopwatch import Layout, Pool
from tests.support import each, tf32
from torch_gemm.formats import FORMATS
from torch_gemm.nn.functional import products_in_steps
from torch_gemm.ops.calls import arguments_by_name

# How far the choice may be behind the best candidate, in the mean and at worst, and the share of shapes on which it
# may be a plan that was never timed
BOUNDS = {
    "sm90": (0.012, 0.30, 0.05),
    "sm90_swapped": (0.008, 0.15, 0.05),
    "sm90_grouped": (0.015, 0.30, 0.05),
    "sm90_terms": (0.015, 0.30, 0.05),
    "multistage": (0.015, 0.30, 0.05),
    "thin": (0.05, 0.80, 0.05),
}


@pytest.fixture(autouse=True)
def tf32_restored():
    with tf32(False):
        yield


@each("kind", BOUNDS)
def test_the_choice_is_near_the_best_of_the_stored_times(kind):
    samples = SampleFile(kind).read().samples
    regret = Regret.of(choices(samples))
    mean, worst, untimed = BOUNDS[kind]
    assert regret.shapes >= 0.95 * len(samples), "the samples are of plans that no longer exist"
    assert regret.mean <= mean, regret
    assert regret.worst <= worst, regret
    assert regret.untimed <= untimed, regret


def test_no_kind_of_work_hides_behind_the_mean():
    samples = SampleFile("sm90").read().samples
    for kind in DENSE:
        regret = Regret.of(choices([sample for sample in samples if sample.kind == kind]))
        assert regret.shapes >= 50, kind
        assert regret.mean <= 0.02, (kind, regret)


@each("shape", [(5221, 3072, 1024), (2066, 17664, 1728), (8704, 5376, 1024)])
def test_a_shallow_product_with_a_residual_takes_a_tile_of_whole_cache_lines(shape):
    plan = torch_gemm.explain(**Sample("residual", Shape(1, *shape)).arguments())
    assert plan.tile[1] % 64 == 0, plan


@each("weight", [(7168, 2048), (4096, 7168)])
def test_large_groups_with_block_scales_take_a_tile_of_whole_blocks(weight):
    plan = torch_gemm.explain(**Sample("grouped_block", Shape(32, 16384, *weight)).arguments())
    assert plan.tile[1] % 128 == 0, plan


@each(("kind", "weight"), [("gate_up_bf16", (1536, 2048)), ("down_bf16", (2048, 768))])
def test_many_large_groups_of_dense_weights_are_not_swapped(kind, weight):
    assert "swap" not in str(torch_gemm.explain(**Sample(kind, Shape(128, 32768, *weight)).arguments()))


@each("precision", FORMATS)
def test_the_sampled_products_are_those_of_a_layer_of_experts(precision):
    gate_up, down = (torch.zeros(8, *sizes, dtype=torch.bfloat16) for sizes in ((512, 384), (384, 256)))
    layer, problems = torch_gemm.nn.Experts.from_float(gate_up, down, precision), []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "grouped_gemm" in op.name():
                arguments = arguments_by_name(op, args, kwargs) | {"block_quantized": "quant" in op.name()}
                problems.append(torch.ops.tgemm._candidates(**arguments, arch="sm_90"))
            return op(*args, **kwargs or {})

    with products_in_steps(), Noting():
        layer(torch.zeros(40, 384, dtype=torch.bfloat16), *route(40, 8))
    shapes = {"gate_up": Shape(8, 80, 512, 384), "down": Shape(8, 80, 384, 256)}
    samples = [Sample(f"{product}_{precision or 'bf16'}", shape) for product, shape in shapes.items()]
    assert problems == [torch.ops.tgemm._candidates(**sample.arguments()) for sample in samples]


def test_regret_is_among_the_timed_plans_that_are_still_candidates():
    sample = Sample("bf16", Shape(1, 300, 3000, 3000))
    modelled = sample.modelled()
    _, second, third, *_ = sorted(modelled, key=modelled.get)
    sample.times = {second: 15.0, third: 12.0, "sm90:tile=1x1": 1.0}
    gone = Sample("bf16", sample.shape, None, {"sm90:tile=1x1": 1.0})
    assert [(choice.plan, choice.regret) for choice in choices([sample, gone])] == [(second, 0.25)]


def test_every_case_that_is_sampled_has_candidates():
    cases = products_in(SUITE, EXTRAS)
    assert {"bf16", "int4_weight", "swiglu"} <= {case.kind for case in cases}
    assert all(Sample(case.kind, case.shape, case.plan).modelled() for case in cases)


def constants_in(header):
    return [float(value) for _, value in CONSTANT.findall(header.read_text())]


@each("kind", COSTS)
def test_a_header_lists_the_constants_of_its_kind_s_model(kind):
    sample = draw(kind, 1, 1)[0]
    assert sample.modelled(constants_in(COSTS[kind])) == sample.modelled()


@pytest.mark.exhaustive
def test_the_fit_finds_the_constants_behind_the_samples(tmp_path):
    header = tmp_path / "costs.h"
    header.write_text(COSTS["sm90"].read_text())
    generator, samples = random.Random(0), draw("sm90", 1, 40)
    hidden = [cost * math.exp(generator.gauss(0, 0.4)) for cost in constants_in(header)]
    for sample in samples:
        sample.times = sample.modelled(hidden)
    fit("sm90", samples, header, rounds=2)
    assert Regret.of(choices(samples, constants_in(header))).mean < Regret.of(choices(samples)).mean / 3


def test_samples_are_read_as_they_were_appended(tmp_path):
    plans = [
        "sm90:tile=128x256,cluster=2x1,split_k=1,tail_split=6",
        "sm90:tile=128x256,cluster=2x1,split_k=1,tail_split=12",
    ]
    plans += ["sm80:tile=16x64,slices=2,split_k=24,split_k_mode=batched"]
    first = Sample("bf16", Shape(1, 2, 3, 4), None, dict(zip(plans[:2], [12.5, 10.0], strict=True)))
    second = Sample("int8", Shape(5, 6, 7, 8), "sm80", dict(zip(plans[1:], [4.0, 6.0], strict=True)))
    SampleFile("sm90", tmp_path).append(second)  # which the next one replaces
    SampleFile("sm90", tmp_path).append(first)
    SampleFile("sm90", tmp_path).read().append(second)
    file = SampleFile("sm90", tmp_path).read()
    assert file.samples == [first, second]
    assert len(file.patterns) == 2


def test_the_timed_plans_are_few_and_begin_with_the_choice():
    assert draw("sm90", 1, 10) == draw("sm90", 1, 10) != draw("sm90", 2, 10)
    for sample in draw("sm90", 1, 10):
        modelled = sample.modelled()
        plans = worth_timing(sample, modelled)
        assert plans[0] == min(modelled, key=modelled.get)
        assert len(set(plans)) == len(plans) <= MOST_CANDIDATES


@each("dtype", [torch.bfloat16, torch.float64, torch.float8_e8m0fnu])
def test_operands_from_a_pool_keep_their_layout_and_do_not_meet_within_a_rotation(dtype):
    pool, like = Pool(dtype, "cpu", 1 << 16), torch.empty(30, 50, dtype=dtype).t()
    views = [pool.take(Layout.of(like)) for _ in range(100)]
    assert {Layout.of(view) for view in views} == {Layout.of(like)}
    starts = [view.storage_offset() * dtype.itemsize for view in views]
    assert all((later - start) % (1 << 16) >= like.nbytes for start, later in pairwise(starts))
    assert all(view.double().isfinite().all() for view in views)
