"""The speed suite's parts that need no GPU."""

import os
import time
from contextlib import closing
from functools import partial

import pytest

import torch_gemm
from benchmarks import layouts, measure
from benchmarks.harness.cases import BARS, EXTRAS, SUITE, Case, Shape, read_cases
from benchmarks.harness.isolation import Crash, Worker, suspect
from benchmarks.harness.work import on_sets, product, tidied
from benchmarks.planner.draw import draw
from benchmarks.report.results import OURS, Result, Run, merged, verdicts
from benchmarks.report.tables import suite_tables, with_tables
from benchmarks.speed import surviving
from benchmarks.workloads import layers, tails
from benchmarks.workloads.kinds import KINDS
from tests.support import each, tf32

CASES = read_cases(SUITE, EXTRAS)


@pytest.fixture(autouse=True)
def tf32_restored():
    with tf32(False):
        yield


def result_of(case, ours_us=10.0, **more):
    times = {"peers": {"cublas": 30.0, "cublaslt": 20.0}, "rivals": {"humming": 15.0}} | more
    return Result(*case[:4], ours_us=ours_us, invariant_us=11.0, floor_us=5.0, **times)


def test_every_case_has_a_kind_and_every_bar_has_cases():
    assert {case.kind for case in [*CASES, *draw("thin", 1), *draw("sm90", 1)]} == set(KINDS)
    assert {case.group for case in CASES} - set(BARS) == {"family", "sweep"}
    assert set(BARS) <= {case.group for case in CASES}


@each(
    "kind",
    [pytest.param(kind, marks=[pytest.mark.exhaustive] * (kind in tails.KINDS | layers.KINDS)) for kind in KINDS],
)
def test_our_call_passes_the_check_and_a_wrong_one_does_not(kind):
    work = KINDS[kind](Shape(1, 32, 256, 256))
    inputs, route = work.inputs("cpu"), work.ours()
    output, exact = tidied(route, on_sets(route, [inputs])(*inputs), inputs), work.exact(*inputs)
    measure.check(output, exact, work.tolerance)
    with pytest.raises(ValueError, match="WRONG"):
        measure.check(output.double().flip(0), exact, measure.PEER_TOLERANCE)


def test_the_draw_over_layouts_is_seeded_and_each_call_gives_matmul_s_result(device):
    calls = layouts.draw_calls(0, 60, most_elements=1 << 16)
    assert calls == layouts.draw_calls(0, 60, 1 << 16) != layouts.draw_calls(1, 60, 1 << 16)
    assert {operand.view for call in calls for operand in call[1:]} == set(layouts.VIEWS)
    for call in calls:
        a, b = call.inputs(device)
        assert [list(a.shape), list(b.shape)] == [call.a.shape, call.b.shape]
        measure.check(torch_gemm.gemm(a, b), product(a, b), layouts.TOLERANCES[call.dtype])


def crashes(culprit, case, field, failures):
    if culprit not in failures:
        suspect(culprit)
        os._exit(1)
    return result_of(case, failures=failures)


@pytest.mark.exhaustive
def test_a_contender_that_ends_its_process_or_hangs_loses_only_its_own_time():
    with closing(Worker(60)) as worker:
        result = surviving(partial(crashes, "marlin"), CASES[0], None, {}, worker)
        assert result.is_complete
        assert result.failures == {"marlin": "CRASHED, the process died"}
        assert OURS in surviving(partial(crashes, ""), CASES[0], None, {}, worker).failures
        worker.patience = 0.1
        with pytest.raises(Crash, match="no answer"):
            worker.run(partial(time.sleep, 60))


def test_a_bar_is_against_the_best_contender_but_for_the_caller_s_own():
    case = Case("weight_few", "int4_weight", Shape(1, 1, 8, 8))
    (line,) = verdicts([result_of(case, extra={"old": 9.0})])
    assert "holds geomean x1.500" in line
    assert "against old x0.900" in line
    assert "SHORT geomean x0.750" in next(verdicts([result_of(case, 20.0)]))
    assert "SHORT 1 of 2 refused" in next(verdicts([result_of(case), result_of(case, 0)]))


def test_runs_merge_in_the_suite_s_order_and_the_last_counts(tmp_path):
    first = Run("H100", "2.11", [result_of(case) for case in CASES[1:]])
    Run("H100", "2.11", [result_of(CASES[5], 7.0), result_of(CASES[0])]).write(tmp_path / "later.json")
    results = merged([first, Run.read(tmp_path / "later.json")]).results
    assert results == [result_of(case, 7.0 if case == CASES[5] else 10.0) for case in CASES]
    with pytest.raises(ValueError, match="expected one GPU"):
        merged([first, Run("H200", "2.11", [])])


@each("table", suite_tables([]))
def test_each_table_has_rows_for_the_whole_suite(table):
    page = with_tables(f"<!-- table: {table} --><!-- end -->", suite_tables([result_of(case) for case in CASES]))
    head, _, *rows = page.splitlines()[1:-1]
    assert {row.count("|") for row in rows} == {head.count("|")}
