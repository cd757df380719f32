"""Memory stays flat over 100,000 calls, and over graphs that are captured and destroyed."""

import json
import random
import resource
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_gemm
from tests.support import BF16, E4M3, I32, U8, finish, gemm, needs_gpu, start_python

ROUNDS, THREADS, CALLS = 10, 4, 2500
PLANS = ["sm90:tile=128x128,schedule=cooperative,split_k=1", "sm90:tile=64x32,split_k=2,split_k_mode=cluster"]
PLANS += ["sm90:tile=64x128,split_k=3,split_k_mode=batched", "sm80:tile=64x64,split_k=2,split_k_mode=serial"]
PLANS += ["sm90:tile=64x64,cluster=1x1,split_k=1,tail_split=2", "thin:tile=4x4,slices=32,split_k=2"]


def dense(a, weight, generator):
    return gemm(a, weight.t(), plan=generator.choice(PLANS))


def with_program(a, weight, generator):
    factor = generator.random()  # which the function is traced again for
    return torch_gemm.gemm(a, weight.t(), epilogue=lambda y: y * y * factor, plan=PLANS[0])


def low_bit(a, weight, _):
    packed = weight.view(U8)[:, : a.size(1) // 2]
    return gemm(a, packed.t(), b_format="int4", scale_b=weight[:, 0], plan="sm90:tile=16x64,slices=4", split_k=1)


def in_12_bits(a, weight, _):
    codes = weight.view(U8)[:, : 48 * -(-a.size(1) // 32)]
    return gemm(a, codes.t(), b_format="fp12", plan="sm90:tile=16x64,slices=4", split_k=1)


def mxfp4_against_fp8(a, weight, _):
    codes = weight.view(U8)[:, : a.size(1) // 2]
    scales = codes.new_full((len(codes), 16), 127).view(torch.float8_e8m0fnu)[:, : -(-a.size(1) // 32)]
    options = {"b_format": "fp4", "scale_block": 32, "plan": "sm90:tile=16x64,slices=4", "split_k": 1}
    return gemm(a.to(E4M3), codes.t(), scale_b=scales.t(), **options)


def grouped(a, weight, _):
    ends = torch.arange(1, 3, dtype=I32, device=a.device)
    return torch_gemm.grouped_gemm(a, weight.t().expand(2, -1, -1), ends, plan="sm80:tile=16x64")


def with_reductions(a, weight, _):
    return torch_gemm.gemm(a, weight.t(), epilogue=lambda y: (y, y.argmax(-1)), plan=PLANS[0])[0]


def in_terms(a, weight, _):
    return gemm(a.float(), weight.float().t(), plan="sm90:tile=64x128,split_k=1")


def joined(a, weight, _):
    return torch.ops.tgemm._gemm_results(a, weight.t(), other_weights=[weight[:8].t()], plan=PLANS[0])[1]


def one_call(generator, x):
    m, n, k = generator.randint(2, 64), 8 * generator.randint(2, 64), 8 * generator.randint(32, 63)
    offset = generator.randint(0, 1)  # an unaligned a is repacked
    others = [with_program, with_reductions, in_terms, in_12_bits, mxfp4_against_fp8, joined]
    (call,) = generator.choices([dense, low_bit, grouped, *others], [12, 2, 2] + [1] * len(others))
    return call(x[:m, offset : k + offset], x[:n, :k], generator)


def make_calls(seed, streams, x):
    generator = random.Random(seed)
    for _ in range(CALLS):
        with torch.cuda.stream(generator.choice(streams)):
            one_call(generator, x)


def host_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize()


def use_after_each_round():
    x = torch.ones(512, 512, dtype=BF16, device="cuda")
    streams = [torch.cuda.Stream() for _ in range(4)]
    for turn in range(1 + ROUNDS):
        with ThreadPoolExecutor(THREADS) as new_threads:
            list(
                new_threads.map(lambda seed: make_calls(seed, streams, x), range(turn * THREADS, (turn + 1) * THREADS))
            )
        torch.cuda.synchronize()
        cache = torch_gemm.cache_info()
        yield host_bytes(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), cache.compiled + cache.loaded


@needs_gpu
def test_changing_shapes_streams_and_threads():
    code = "import json, tests.ops.test_memory as t; print(json.dumps(list(t.use_after_each_round())))"
    output, _ = finish(start_python(code))
    print(output)
    host, allocated, reserved, kernels = zip(*json.loads(output), strict=True)
    assert host[-1] - host[0] < 2 << 20  # 21 bytes a call
    assert set(allocated) == {512 * 512 * 2}
    assert reserved[-1] - reserved[0] <= 4 << 20
    assert len(set(kernels)) == 1


def test_each_kind_of_call_is_valid(device):
    generator, x = random.Random(0), torch.ones(512, 512, dtype=BF16)
    assert all(one_call(generator, x).isfinite().all() for _ in range(60))


def growth_for_each_graph(call, graphs=500):
    x, stream = torch.ones(512, 512, dtype=BF16, device="cuda"), torch.cuda.Stream()
    used = []
    with torch.cuda.stream(stream):
        call(x, x)
        for _ in range(2 * graphs):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            call(x, x)
            graph.capture_end()
            graph.replay()
            stream.synchronize()
            del graph
            torch.cuda.empty_cache()
            used.append(host_bytes())
    return (used[-1] - used[-1 - graphs]) / graphs


@needs_gpu
def test_a_destroyed_graph_leaves_no_more_host_memory_than_one_of_pytorch_s_own():
    code = "import torch, tests.ops.test_memory as t; print(t.growth_for_each_graph({}))"
    control, ours = (float(finish(start_python(code.format(call)))[0]) for call in ("torch.add", "t.gemm"))
    print(f"bytes a graph: {ours}, and {control} with torch.add")
    assert ours < control + 4096
