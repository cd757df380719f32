"""Seeded configurations of dense kernels, each on 50 random shapes, against float64."""

import random
from types import MappingProxyType

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    CLUSTERS,
    DTYPES,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FAMILY_OPERANDS,
    I8,
    I32,
    LOWER_TILES,
    MULTISTAGE_TILES,
    OUTPUTS,
    SPLIT_MODES,
    SWAPPED_DENSE_TILES,
    THIN_OPERANDS,
    THIN_TILES,
    TILES,
    U8,
    as_output,
    assert_same,
    powers_of_two,
    reference,
    tf32,
    tile_hint,
    whole,
)

SHAPES = 50
LARGEST = {"batch": 3, "m": 300, "n": 416, "k": 800}
FAMILIES = ["sm90"] * 5 + ["sm80"] * 3 + ["sm75", "sm75", "simt", "simt", "dp4a", "wmma", "sm70"]


class Pool:
    """Values for the largest shape, of which each call takes a corner. A stray read finds other values."""

    def __init__(self, values, sizes, transposed=False):
        self.sizes = sizes
        self.values = values.mT.contiguous().mT if transposed and values.dim() > 1 else values
        self.copies = {"cpu": self.values}

    def corner(self, shape, device):
        if device not in self.copies:
            self.copies[device] = self.values.to(device)
        return self.copies[device][tuple(slice(size) for size in self.sizes(**shape))]


class Configuration:
    """Everything that selects a kernel."""

    families, gates, blocks, runs = FAMILIES, True, True, True
    operands, allows_tf32 = FAMILY_OPERANDS, True

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pools, self.options = {}, {}
        self.family = self.one_of(*self.families)
        dtypes = self.one_of(*self.operands.get(self.family, THIN_OPERANDS))
        self.dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes, dtypes)
        self.integers = not self.dtypes[0].is_floating_point
        older = self.integers and self.family in ("simt", "sm75", "sm80")
        self.packed = older and self.chance(0.4)
        self.interleave = (64 if self.packed else 32) if older and self.runs and self.chance(0.25) else 0
        self.gated = self.gates and not self.interleave and self.chance(0.15)
        self.quantizes = self.blocks and not self.interleave and self.chance(0.12)
        self.batched = not self.interleave and self.chance(0.4)
        self.remainders = {name: 0 if self.interleave else self.one_of(0, 0, 0, 8, 4, 2, 1) for name in "nk"}
        self.remainders["n"] *= 2 if self.gated else 1
        self.draw_operands()
        self.draw_scales()
        self.draw_output()
        self.draw_terms()
        self.draw_plan()

    def one_of(self, *values):
        return self.random.choice(values)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def add(self, name, make, sizes, dtype, in_batch=True):
        if self.batched and in_batch and (name == "a" or self.chance()):
            sizes = lambda own=sizes, **shape: (shape["batch"], *own(**shape))  # noqa: E731
        largest = sizes(**LARGEST | ({"n": 448, "k": 832} if self.interleave else {}))
        self.pools[name] = Pool(make(*largest, dtype=dtype), sizes, self.chance(0.7 if name == "b" else 0.25))

    def draw_operands(self):
        def make(*shape, dtype):
            return torch.randint(0, 256, shape, dtype=U8) & 0x99 if self.packed else whole(*shape, dtype=dtype)

        if self.packed:
            self.options |= {name: self.one_of("int4", "uint4") for name in ("a_format", "b_format")}
        if runs := self.interleave:
            self.options["interleave"] = runs
            self.add("a", make, lambda m, k, **_: (k // runs, m, 32), self.dtypes[0])
            self.add("b", make, lambda n, k, **_: (k // runs, n, 32), self.dtypes[1])
        else:
            self.add("a", make, lambda m, k, **_: (m, k), self.dtypes[0])
            self.add("b", make, lambda n, k, **_: (k, n), self.dtypes[1])

    def draw_scales(self):
        plain_bytes = self.dtypes[0].itemsize == 1 and not self.packed and not self.interleave
        self.in_blocks = self.blocks and plain_bytes and self.family != "wmma" and self.chance(0.4)
        of_a = [lambda **_: (1, 1), lambda m, **_: (m, 1)]
        of_b = [lambda **_: (1, 1), lambda n, **_: (1, n)]
        if self.in_blocks:
            self.options["scale_block"] = 128
            of_a += [lambda m, k, **_: (m, -(-k // 128))] * 5
            of_b += [lambda n, k, **_: (-(-k // 128), -(-n // 128))] * 4 + [lambda n, k, **_: (-(-k // 128), n)] * 2
        for name, sizes in [("scale_a", of_a), ("scale_b", of_b)]:
            if self.chance(0.9 if self.in_blocks else 0.4):
                self.add(name, powers_of_two, self.one_of(*sizes), self.one_of(F32, F32, F16, BF16))

    def draw_output(self):
        self.smooth = not self.gated and not self.quantizes and self.interleave != 64 and self.chance(0.12)
        if self.quantizes:
            self.options["out_dtype"] = self.one_of(E4M3, E5M2, I8)
            return
        outputs = {0: OUTPUTS, 32: DTYPES, 64: ["int4", "uint4"]}[self.interleave]
        out = F32 if self.smooth or self.gated else self.one_of(*outputs)
        self.options |= as_output(out)
        if self.chance(0.3) and not self.smooth:
            halves = 2 if self.gated else 1
            sizes = self.one_of(lambda **_: (1,), lambda m, **_: (m, 1), lambda n, **_: (n // halves,))
            self.add("out_scale", powers_of_two, sizes, F32, in_batch=False)
        if (isinstance(out, str) or not out.is_floating_point) and self.chance():
            self.add("out_zero", whole, lambda **_: (1,), I32, in_batch=False)

    def draw_terms(self):
        if self.gated:
            # Gates so large that each of these is the identity.
            self.options["activation"] = self.one_of(*reference.GATES)
            self.add("bias", lambda *shape, dtype: whole(*shape, dtype=dtype) + 2**17, lambda n, **_: (1, n), F32)
            return
        if self.smooth or self.chance(0.3):
            self.options["activation"] = self.one_of(*reference.ACTIVATIONS) if self.smooth else "relu"
        if self.chance():
            self.add("bias", whole, lambda n, **_: (1, n), self.one_of(F16, BF16, F32, F64, I32))
        if self.interleave != 64 and self.chance(0.4):
            sizes = (lambda m, n, **_: (n // 32, m, 32)) if self.interleave else lambda m, n, **_: (m, n)
            self.add("c", whole, sizes, self.one_of(*DTYPES))
            self.options["beta"] = self.one_of(1, 0, 3, 0.25)
        if self.integers and not self.in_blocks and self.chance(0.3):
            self.add("zero_a", whole, self.one_of(lambda **_: (1, 1), lambda m, **_: (m, 1)), I32)
        self.options["alpha"] = self.one_of(1, 1, 2, -0.5)

    def draw_plan(self):
        if self.family == "sm90":
            plan = tile_hint(self.one_of(*TILES), self.one_of(*CLUSTERS))
        else:
            plan = f"{self.family}:tile={self.one_of(*MULTISTAGE_TILES)}"
        self.options |= {"plan": plan, "fast_accum": self.chance(0.3), "batch_invariant": self.chance(0.1)}
        self.options["split_k_mode"] = self.one_of(None, None, *SPLIT_MODES)

    def draw_shape(self):
        """N and K keep their alignment, and K is long enough to split, so that most shapes share one kernel."""
        shape = {"batch": self.random.randint(1, 3), "m": round(LARGEST["m"] ** self.random.random())}
        step = max(32, self.interleave)
        for name, remainder in self.remainders.items():
            fewest = 192 // step if name == "k" and self.options["split_k_mode"] else int(remainder == 0)
            shape[name] = self.random.randrange(fewest, LARGEST[name] // step) * step + remainder
        return shape, self.random.randint(2, 8) if self.options["split_k_mode"] else 1

    def arguments(self, shape, device):
        return self.options | {name: pool.corner(shape, device) for name, pool in self.pools.items()}


class SplitLastWave(Configuration):
    """These shapes have less than one wave, so all their tiles are left over."""

    def draw_plan(self):
        super().draw_plan()
        self.options["plan"] += f",tail_split={self.one_of(2, 3, 5)},split_k=1"
        self.options |= {"split_k_mode": None, "batch_invariant": False}

    def draw_shape(self):
        return super().draw_shape()[0], None


class Thin(Configuration):
    families, blocks = ("thin",), False

    def draw_plan(self):
        self.options |= {"plan": f"thin:{self.one_of(*THIN_TILES)}", "split_k_mode": self.one_of(None, "batched")}


class Swapped(Configuration):
    families = ("sm90",)

    def add(self, name, make, sizes, dtype, in_batch=True):
        """Only K-major operands can be swapped."""
        super().add(name, make, sizes, dtype, in_batch)
        if name in ("a", "b"):
            pool = self.pools[name]
            self.pools[name] = Pool(pool.values.contiguous(), pool.sizes, transposed=name == "b")

    def draw_plan(self):
        super().draw_plan()
        tile = self.one_of(*SWAPPED_DENSE_TILES, *LOWER_TILES[::3])
        self.options["plan"] = f"sm90:{tile},cluster={self.one_of(*CLUSTERS)}"


class WithProgram(Configuration):
    """Each step keeps values exact in float32, which those behind a gate are too large for."""

    gates, runs = False, False
    EXTENTS = (lambda **_: (1, 1), lambda m, **_: (m, 1), lambda n, **_: (1, n), lambda m, n, **_: (m, n))
    STEPS = (
        torch.add,
        torch.sub,
        torch.maximum,
        lambda y, t: torch.where(t > 0, y, -y),
        lambda y, t: y.clamp(-9, 9) * t,
    )

    def draw_terms(self):
        super().draw_terms()
        steps = self.random.choices(self.STEPS, k=self.random.randint(1, 6))
        for index in range(len(steps)):
            self.add(f"tensor {index}", whole, self.one_of(*self.EXTENTS), self.one_of(F32, BF16, F16, I8))

        def epilogue(y, *tensors):
            for step, tensor in zip(steps, tensors, strict=True):
                y = step(y, tensor)
            return y

        self.options["epilogue"] = epilogue

    def arguments(self, shape, device):
        arguments = super().arguments(shape, device)
        tensors = [arguments.pop(name) for name in self.pools if name.startswith("tensor")]
        return arguments | {"epilogue_args": tensors}


class Terms(Configuration):
    families, operands, allows_tf32 = ("sm90",), MappingProxyType({"sm90": [F32]}), False

    def draw_plan(self):
        super().draw_plan()
        tile = self.one_of(*torch.ops.tgemm._menu("sm90_terms"))
        self.options["plan"] = f"sm90:{tile},cluster={self.one_of(*CLUSTERS)}"


class WithSinks(WithProgram):
    """Sums are of whole numbers, so that their order does not matter."""

    blocks = False
    RESULTS = (
        lambda y: y,
        lambda y: y.relu(),
        lambda y: y.clamp(-99, 99).round().sum(-1),
        lambda y: y.amin(-1),
        lambda y: y.amax(-1),
        lambda y: y.argmin(-1),
        lambda y: y.clamp(max=9).argmax(-1),
    )

    def draw_output(self):
        self.smooth, self.options["out_dtype"] = False, self.one_of(*DTYPES)

    def draw_terms(self):
        super().draw_terms()
        self.pointwise = self.options["epilogue"]
        self.results = self.random.sample(self.RESULTS, self.random.randint(1, 4))
        self.options["epilogue"] = lambda *args: tuple(result(self.pointwise(*args)) for result in self.results)

    def expected(self, arguments):
        y = reference.gemm(**arguments | {"epilogue": self.pointwise, "out_dtype": F64})
        for value in (result(y) for result in self.results):
            if value.shape == y.shape:
                yield reference.convert(value, self.options["out_dtype"])
            else:
                yield value.float() if value.is_floating_point() and self.dtypes[0] != F64 else value


COUNTS = {Configuration: 400, SplitLastWave: 20, Thin: 20, Swapped: 20, WithProgram: 20, Terms: 20, WithSinks: 30}


def compare(configuration, shape, actual):
    arguments = configuration.arguments(shape, "cpu")
    if isinstance(actual, tuple):
        results = reference.gemm_quant(**arguments) if configuration.quantizes else configuration.expected(arguments)
        for own, expected in zip(actual, results, strict=True):
            assert_same(own.cpu(), expected)
    elif configuration.smooth:
        torch.testing.assert_close(actual.cpu(), reference.gemm(**arguments), rtol=1e-5, atol=1e-5)
    else:
        assert_same(actual.cpu(), reference.gemm(**arguments))


def check_configuration(configuration, device, count):
    op = torch_gemm.gemm_quant if configuration.quantizes else torch_gemm.gemm
    shapes = [configuration.draw_shape() for _ in range(count)]
    with tf32(configuration.allows_tf32):
        results = [op(**configuration.arguments(shape, device), split_k=parts) for shape, parts in shapes]
    for (shape, parts), actual in zip(shapes, results, strict=True):
        try:
            compare(configuration, shape, actual)
        except AssertionError as error:
            pytest.fail(f"{shape} in {parts} parts, {configuration.options}, {list(configuration.pools)}: {error}")


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind, count in COUNTS.items() for seed in range(count)])
def test_on_cuda(kind, seed):
    check_configuration(kind(seed), "cuda", SHAPES)


@pytest.mark.parametrize("kind", COUNTS)
def test_on_the_cpu(kind):
    for seed in range(COUNTS[kind]):
        check_configuration(kind(seed), "cpu", 2)


@pytest.mark.parametrize(("kind", "sign"), [(SplitLastWave, "tail_split"), (Thin, "thin"), (Swapped, "swap=1")])
def test_the_plans_are_of_the_kind_that_is_meant(kind, sign):
    plans = []
    for configuration in map(kind, range(COUNTS[kind])):
        shape, parts = configuration.draw_shape()
        options = {"split_k": parts, "block_quantized": configuration.quantizes, "arch": "sm_90"}
        with tf32():
            plans.append(str(torch_gemm.explain(**configuration.arguments(shape, "meta"), **options)))
    assert sum(sign in plan for plan in plans) >= 0.7 * len(plans)
