"""Memory stays flat over 100,000 calls."""

import json
import random
import resource
from concurrent.futures import ThreadPoolExecutor

import torch
from support import BF16, finish, gemm, needs_gpu, start_python

import torch_gemm

ROUNDS, THREADS, CALLS = 10, 4, 2500
PLANS = ["sm90:tile=128x128,schedule=cooperative,split_k=1", "sm90:tile=64x32,split_k=2,split_k_mode=cluster"]
PLANS += ["sm90:tile=64x128,split_k=3,split_k_mode=batched", "sm80:tile=64x64,split_k=2,split_k_mode=serial"]


def make_calls(seed, streams, x):
    generator = random.Random(seed)
    for _ in range(CALLS):
        m, n, k = generator.randint(2, 64), 8 * generator.randint(2, 64), 8 * generator.randint(32, 63)
        offset = generator.randint(0, 1)  # an unaligned a is repacked
        with torch.cuda.stream(generator.choice(streams)):
            gemm(x[:m, offset : k + offset], x[:n, :k].t(), plan=generator.choice(PLANS))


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
        with open("/proc/self/statm") as statm:
            host = int(statm.read().split()[1]) * resource.getpagesize()
        yield host, torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), cache.compiled + cache.loaded


@needs_gpu
def test_changing_shapes_streams_and_threads():
    output, _ = finish(start_python("import json, test_memory as t; print(json.dumps(list(t.use_after_each_round())))"))
    print(output)
    host, allocated, reserved, kernels = zip(*json.loads(output), strict=True)
    assert host[-1] - host[0] < 2 << 20  # 21 bytes a call
    assert set(allocated) == {512 * 512 * 2}
    assert reserved[-1] - reserved[0] <= 4 << 20
    assert len(set(kernels)) == 1
