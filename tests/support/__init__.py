"""Inputs whose results are exact, buffers that show a stray access, and comparison bit for bit."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_gemm
from tests.support import reference

ROOT = Path(__file__).parents[2]

gemm = torch.ops.tgemm.gemm

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
I32, I8, U8 = torch.int32, torch.int8, torch.uint8

OPERAND_PAIRS = [(BF16, BF16), (F16, F16), (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)]
OPERAND_PAIRS += [(I8, I8), (I8, U8), (U8, I8), (U8, U8)]
DTYPES = [F64, F32, F16, BF16, E4M3, E5M2, I32, I8, U8]
OUTPUTS = [*DTYPES, "int4", "uint4"]
LAYOUTS = ["nt", "nn", "tn", "tt"]
CLUSTERS = ["1x1", "2x1", "1x2", "2x2", "3x1", "1x4"]
SPLIT_MODES = ["serial", "batched", "cluster"]


def hints_of(text):
    return dict(hint.split("=") for hint in text.split(":")[-1].split(","))


def menu(kind):
    return [hints_of(text) for text in torch.ops.tgemm._menu(kind)]


# (M, N, schedule)
TILES = [(*map(int, hints["tile"].split("x")), hints["schedule"]) for hints in menu("sm90")]
MULTISTAGE_TILES = [hints["tile"] for hints in menu("multistage")]
SMALL_MATRIX_TILE = "32x32"  # it serves batches of float32 alone
THIN_TILES = torch.ops.tgemm._menu("thin")
SWAPPED_DENSE_TILES = torch.ops.tgemm._menu("sm90_swapped_dense")
# The heights below a menu's tile, which its kernel serves too
LOWER_TILES = [f"tile={rows}x128,slices=1,swap=1" for rows in (136, *range(152, 208, 8))]
LOWER_TILES += [f"tile={rows}x192,slices=1,swap=1" for rows in range(104, 192, 8)]

# Each family with each kind of operand that it takes.
BYTES = [(I8, I8), (I8, U8), (U8, I8), (U8, U8)]
FP8_PAIRS = [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)]
FAMILY_OPERANDS = {
    "simt": [F64, F32, F16, BF16, (E4M3, E5M2), (E5M2, E4M3), (I8, U8), (U8, I8)],
    "dp4a": BYTES,
    "wmma": [F16, *BYTES],
    "sm70": [F16],
    "sm75": [F16, *FP8_PAIRS[:2], *BYTES],
    "sm80": [F64, F32, F16, BF16, *FP8_PAIRS, *BYTES],
    "sm90": [F32, *OPERAND_PAIRS],
}
THIN_OPERANDS = [F64, F32, F16, BF16, (E4M3, E5M2), (U8, I8)]


@contextlib.contextmanager
def tf32(allowed=True):
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def cuda_tool(name):
    """A file from NVIDIA's packages that PyTorch does not bring."""
    found = sorted((ROOT / "build" / "cuda-tools").rglob(name))
    return found[0] if found else pytest.skip(f"needs {name}: run `make cuda-tools`")


def each(name, values):
    return pytest.mark.parametrize(name, values, ids=lambda value: re.sub(r"torch\.| at 0x\w+| ", "", str(value)))


def needs_gpu(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("cuda")(test))


def as_output(out):
    return {"out_format": out} if isinstance(out, str) else {"out_dtype": out}


def tile_hint(tile, cluster=None):
    return "sm90:tile={}x{},schedule={}".format(*tile) + (f",cluster={cluster}" if cluster else "")


def has_tile(plan, hint):
    """A hint for a tile that cannot run the call quietly gets another."""
    asked, given = hints_of(hint), hints_of(str(plan))
    return all(given.get(key) == asked[key] for key in ("tile", "schedule", "slices") if key in asked)


def fits(hint, **arguments):
    """Whether the tile can run such a call at all. Tests leave out the others, and assert the tile of these."""
    with tf32():
        return has_tile(explain(4096, 4096, 4096, plan=hint, split_k=1, **arguments), hint)


def check_tile(a, b, hint, **arguments):
    """`check_out` on the very tile that the hint names."""
    arguments = {"plan": hint, "split_k": 1} | arguments
    assert has_tile(torch_gemm.explain(a, b, **arguments), hint)
    check_out(a, b, **arguments)


def whole(*shape, dtype=BF16, limit=2):
    """Small whole numbers, whose products and sums are exact in every accumulator."""
    return torch.randint(0 if dtype == U8 else -limit, limit + 1, shape).to(dtype)


def powers_of_two(*shape, dtype=F32):
    return (2.0 ** torch.randint(-2, 2, shape)).to(dtype)


def linear_gates(n, gate=512.0):
    """A SwiGLU whose gates are so large that silu is the identity, in float32."""
    return {"activation": "swiglu", "bias": torch.cat([torch.full((n // 2,), float(gate)), whole(n // 2, dtype=F32)])}


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def explain(m, n, k, dtype=BF16, layout="nt", arch="sm_90", **arguments):
    """The plan on an H100, or another GPU, without one."""
    a = meta(m, k, dtype=dtype) if layout[0] == "n" else meta(k, m, dtype=dtype).t()
    b = meta(k, n, dtype=dtype) if layout[1] == "n" else meta(n, k, dtype=dtype).t()
    return torch_gemm.explain(a, b, arch=arch, **arguments)


def poisoned(*shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else 101).to(dtype)


def surrounded(tensor, transposed=False, aligned=True):
    """The same values with poison on all sides of each matrix, and the buffer that holds both."""
    if transposed:
        view, buffer = surrounded(tensor.mT, aligned=aligned)
        return view.mT, buffer
    *batch, rows, columns = tensor.shape
    margin = 16 if aligned else 1
    pitch = (columns + 47) // 16 * 16 + (0 if aligned else 3)
    buffer = poisoned(*batch, rows + 2, pitch, dtype=tensor.dtype)
    view = buffer[..., 1 : rows + 1, margin : margin + columns]
    view.copy_(tensor)
    return view, buffer


def operands(m, n, k, dtypes=BF16, layout="nt", batch=(), aligned=True):
    """`layout` is BLAS's: "nt" has K contiguous in both, as a linear layer does."""
    a_dtype, b_dtype = dtypes if isinstance(dtypes, tuple) else (dtypes, dtypes)
    a, _ = surrounded(whole(*batch, m, k, dtype=a_dtype), layout[0] == "t", aligned)
    b, _ = surrounded(whole(*batch, k, n, dtype=b_dtype), layout[1] == "t", aligned)
    return a, b


def through_the_epilogue(values, **arguments):
    """What the op makes of each of the float32 `values`, as float64."""
    zeros = torch.zeros(len(values), 16, dtype=BF16)
    return gemm(zeros[:1], zeros.t(), bias=torch.as_tensor(values, dtype=F32), **arguments)[0].double()


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def check(a, b, **arguments):
    """The op gives the reference's bits, in a new contiguous tensor."""
    result = gemm(a, b, **arguments)
    assert result.is_contiguous()
    assert_same(result, reference.gemm(a, b, **arguments))
    return result


def check_out(a, b, transposed=False, aligned=True, **arguments):
    """The op gives the reference's bits in `out`, and leaves what is around it."""
    expected = reference.gemm(a, b, **arguments)
    out, buffer = surrounded(poisoned(*expected.shape, dtype=expected.dtype), transposed, aligned)
    torch_gemm.gemm(a, b, out=out, **arguments)
    assert_same(out, expected)
    assert_same(buffer, surrounded(expected, transposed, aligned)[1])


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def kernels_of(run):
    """The names of what a call runs on the GPU, once it is warm."""
    run()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def assert_clean(plan):
    kernel = plan.compile()
    assert kernel.cubin.startswith(b"\x7fELF")
    assert 0 < kernel.registers <= 255
    assert kernel.spill_bytes == 0, plan
    # C75xx says that wgmma was serialised or setmaxnreg ignored.
    assert not any(sign in kernel.log.lower() for sign in ("c75", "warning", "performance")), kernel.log
    assert " 0 bytes stack frame" in kernel.log
    return kernel


def machine_code(kernel, folder):
    (folder / "kernel").write_bytes(kernel.cubin)
    return subprocess.run([cuda_tool("nvdisasm"), folder / "kernel"], capture_output=True, text=True, check=True).stdout


def start_python(code, **environment):
    """`PYTHONPATH` names the folder that has the package, which is not looked for in the current one."""
    path = os.pathsep.join([environment.get("PYTHONPATH", str(Path(torch_gemm.__file__).parents[1])), str(ROOT)])
    environment = os.environ | environment | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, cwd=ROOT, text=True, **pipes)


def finish(process):
    """Its output and its error output, once it has succeeded."""
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output, errors
