"""Streams, graphs, threads and processes."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_gemm
from tests.support import (
    BF16,
    F32,
    I8,
    LAYOUTS,
    SPLIT_MODES,
    assert_same,
    check,
    each,
    finish,
    gemm,
    needs_gpu,
    operands,
    reference,
    start_python,
    whole,
)

SPLITS = [{"split_k": 1}, *({"split_k": 4, "split_k_mode": mode} for mode in SPLIT_MODES)]


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@needs_gpu
@each("mode", SPLIT_MODES)
def test_two_graphs_replayed_on_two_streams_keep_their_bits(mode):
    options = {"split_k": 4, "split_k_mode": mode, "out_dtype": F32}
    inputs = [(torch.randn(100, 2048).to(BF16), torch.randn(2048, 200).to(BF16)) for _ in range(2)]
    expected = [gemm(a, b, **options) for a, b in inputs]
    graphs = [capture(lambda a=a, b=b: gemm(a, b, **options)) for a, b in inputs]
    streams = [torch.cuda.Stream() for _ in graphs]
    mismatches = torch.zeros(2, dtype=torch.int64)
    larger = operands(1000, 1000, 512)
    torch.cuda.synchronize()
    for replay in range(1000):
        for i, (graph, result) in enumerate(graphs):
            with torch.cuda.stream(streams[i]):
                result.fill_(torch.nan)
                graph.replay()
                mismatches[i] += (result != expected[i]).sum()
        if replay % 100 == 0:
            gemm(*larger, **options)
    torch.cuda.synchronize()
    assert mismatches.tolist() == [0, 0]


@needs_gpu
@each("split", SPLITS)
@each("graphed", [False, True])
def test_chained_calls_see_what_was_written_just_before(split, graphed):
    size = 512
    orders = [torch.randperm(size) for _ in range(100)]
    identity = torch.eye(size, dtype=BF16)
    shuffles = [identity[order] for order in orders]
    first, weight = whole(16, size, limit=100), torch.empty(size, size, dtype=BF16)

    def chain():
        x = first
        for shuffle in shuffles:
            # Our own kernel writes the weight, as it is the one that lets its successor start early.
            torch_gemm.gemm(shuffle, identity, out=weight)
            x = gemm(gemm(x, weight.t(), **split), identity, **split)
        return x

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        if graphed:
            graph, result = capture(chain)
            graph.replay()
        else:
            result = chain()
    torch.cuda.synchronize()
    expected = first
    for order in orders:
        expected = expected[:, order]
    assert_same(result, expected)


@needs_gpu
def test_an_address_reused_for_another_shape():
    memory = whole(2, 64 * 256)
    for m, k in [(64, 256), (128, 128), (256, 64), (64, 256)]:
        check(memory[0].view(m, k), memory[1].view(k, m))


@each("split", SPLITS)
def test_many_threads_at_once(device, split):
    inputs = [operands(10 + 40 * i, 96, 600) for i in range(8)]

    def work(pair):
        return [gemm(*pair, **split) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        for pair, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_same(torch.stack(results), reference.gemm(*pair).expand(20, -1, -1))


@needs_gpu
@each("layout", LAYOUTS)
def test_an_aligned_call_allocates_only_its_output(layout):
    a, b = operands(2048, 2048, 512, layout=layout)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    gemm(a, b)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@needs_gpu
def test_calls_of_several_kernels_can_be_captured():
    a, b = operands(50, 60, 700, I8, "tn", aligned=False)
    zero, x = whole(50, dtype=torch.int32), torch.randn(9, 100)
    graph, (product, (q, _)) = capture(
        lambda: (gemm(a, b, zero_a=zero, split_k=2, split_k_mode="serial"), torch_gemm.quantize(x, I8, "tensor"))
    )
    graph.replay()
    assert_same(product, reference.gemm(a, b, zero_a=zero))
    assert_same(q, torch_gemm.quantize(x, I8, "tensor")[0])


@needs_gpu
@each("between", [0, 1, 3])
@each("written", ["b", "scale_b", "up"])
def test_in_a_graph_a_weight_that_an_earlier_product_writes_is_not_loaded_early(between, written):
    """The first product keeps one SM busy for long, so the others start beside it."""
    a, b, x = whole(16, 1 << 16), whole(64, 1 << 16).t(), whole(8, 64)
    a[:, 64:] = 0
    codes, gate, rows = whole(64, 2048, dtype=I8).t(), whole(16, 64).t(), whole(8, 2048)

    def chain():
        made = gemm(a, b, plan="sm90:tile=16x64,swap=1,split_k=1")
        for _ in range(between):
            gemm(x, gate, plan="sm90")
        if written == "scale_b":
            return gemm(rows, codes, scale_b=made, scale_block=128, out_dtype=F32, plan="sm90")
        if written == "b":
            return gemm(x, made.t(), out_dtype=F32, plan="sm90")
        halves = {"other_weights": [made.t()], "epilogue": "v1;y;first 0;second 0;mul 1 2", "out_dtype": F32}
        return torch.ops.tgemm._gemm_results(x, gate, **halves)[0]

    chain()
    graph, result = capture(chain)
    for _ in range(3):
        a[:, :64] = whole(16, 64, limit=1)
        graph.replay()
        assert_same(result, chain())


@needs_gpu
def test_a_batch_with_one_weight_is_one_kernel_of_ours():
    a, b = whole(8, 300, 256), whole(512, 256).t()
    assert str(torch_gemm.explain(a, b)) == str(torch_gemm.explain(a.flatten(0, 1), b))
    gemm(a, b)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        gemm(a, b)
        torch.cuda.synchronize()
    (kernel,) = (event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    assert kernel.startswith("tgemm_sm90_bf16_")


FIRST_CALL = """
import os, threading, torch, torch_gemm
assert not torch.cuda.is_initialized()
def ones(): return torch.ones(64, 512, dtype=torch.bfloat16, device="cuda")
def call(a): return torch_gemm.gemm(a, a.t(), split_k=2, split_k_mode="serial")
"""
FIRST_CALLS = {
    "capture": """
a, graph = ones(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph): result = call(a)
graph.replay()
print(result.float().unique().item())
""",
    "thread": """
a = ones()
thread = threading.Thread(target=lambda: print(call(a).float().unique().item()))
thread.start()
thread.join()
""",
    "fork": """
if os.fork() == 0: print(call(ones()).float().unique().item())
else: os.wait()
""",
}


@needs_gpu
@each("place", FIRST_CALLS)
def test_the_first_call_of_a_process(place):
    output, errors = finish(start_python(FIRST_CALL + FIRST_CALLS[place]))
    assert output == "512.0\n", errors


GREEN_CONTEXT = """
import torch, tests.support as support
from torch.cuda.green_contexts import GreenContext
torch.set_default_device("cuda")
a, b = support.operands(2048, 2048, 512)
few = support.operands(16, 256, 4096)
green = GreenContext.create(8)
green.set_context()
support.check(a, b, plan="sm90:tile=128x128,cluster=2x1")
support.check(*few)
support.check(*few, plan="sm90:split_k=8,split_k_mode=cluster")
small = support.torch_gemm.explain(*few)
green.pop_context()
torch.cuda.synchronize()
assert support.torch_gemm.explain(*few) == support.torch_gemm.explain(*few, arch="sm_90") != small
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    support.gemm(a, b, plan="sm90:tile=128x128,cluster=2x1")
    torch.cuda.synchronize()
profile.export_chrome_trace(TRACE)
"""


@needs_gpu
def test_a_first_call_in_a_green_context_leaves_later_ones_the_whole_gpu(tmp_path):
    finish(start_python(f"TRACE = {str(tmp_path / 'trace')!r}" + GREEN_CONTEXT, TGEMM_EMULATE=""))
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    grids = [event["args"]["grid"][0] for event in events if event.get("cat") == "kernel"]
    assert grids == [torch.cuda.get_device_properties().multi_processor_count // 2 * 2]
