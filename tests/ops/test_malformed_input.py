"""Random nonsense ends in the contract's error, and whatever is accepted can be planned."""

import random
from functools import partial

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    DTYPES,
    E4M3,
    F16,
    F32,
    F64,
    FAMILY_OPERANDS,
    I8,
    I32,
    U8,
    each,
    explain,
    gemm,
    grouped_inputs,
    tf32,
)

HINTS = {
    "tile": ["1x1", "64x48", "128x256", "1024x1024", "7x999"],
    "teams": ["1", "2"],
    "schedule": ["cooperative", "pingpong"],
    "cluster": ["1x2", "4x2"],
    "tail_split": ["1", "3", "256"],
    "slices": ["1", "3", "8", "128"],
    "swap": ["0", "1"],
    "patch": ["1x1", "2x4", "8x1", "1x7"],
    "split_k": ["1", "2", "8", "256"],
    "split_k_mode": ["serial", "batched", "cluster"],
}
JUNK = ["", ",", ":", "=", "x", "0", "-1", "9" * 30, " ", "\0", "\n", "é", '"', "../", "tile", "%s", "x" * 10000]


def plan_text(generator):
    left_out = generator.choice(["teams", "schedule"]), generator.choice(["patch", "cluster"])
    keys = generator.sample([key for key in HINTS if key not in left_out], generator.randint(1, len(HINTS) - 2))
    hints = ",".join(f"{key}={generator.choice(HINTS[key])}" for key in keys)
    return f"{generator.choice([*FAMILY_OPERANDS, 'thin'])}:{hints}"


def outcome(call):
    """The call's result, or its message."""
    try:
        return call()
    except RuntimeError as error:
        kind, message = type(error), str(error)
    assert kind is RuntimeError
    assert message.startswith("tgemm: "), message
    return message


def is_planned(text, explain_call):
    """Either on the family that the text names, or not at all, with a message about the plan."""
    with tf32():
        result = outcome(lambda: explain_call(plan=text))
    assert result.startswith("tgemm: plan") if isinstance(result, str) else text.startswith(result.family), result
    return not isinstance(result, str)


def test_damaged_plan_text():
    generator, a = random.Random(0), torch.ones(2, 2, dtype=F16)
    refused = 0
    for _ in range(3000):
        text = plan_text(generator)
        start = generator.randrange(len(text))
        text = text[:start] + generator.choice(JUNK) + text[start + generator.randint(0, 3) :]
        result = outcome(lambda text=text: gemm(a, a, plan=text).tolist())
        assert result == [[2, 2], [2, 2]] or result.startswith("tgemm: plan")
        refused += isinstance(result, str)
    assert 2500 < refused < 3000


@each("arch", ["sm_70", "sm_75", "sm_86", "sm_90"])
def test_any_hints_find_a_kernel(arch):
    generator = random.Random(arch)
    epilogues = [{}, {"activation": "swiglu", "out_format": "int4"}, {"activation": "geglu", "block_quantized": True}]
    epilogues += [{"epilogue": "v1;y;even 0;odd 0;sin 1;mul 3 2", "out_dtype": F16}]
    planned = 0
    for _ in range(3000):
        text, sizes = plan_text(generator), [generator.choice([2, 200, 4096, 70000]) for _ in range(3)]
        call = (*sizes, generator.choice([F16, BF16, F32, F64, I8, E4M3]), generator.choice(["nt", "tn"]), arch)
        epilogue = generator.choice(epilogues)
        planned += is_planned(text, partial(explain, *call, **epilogue))
    assert planned > 300


@each("arch", ["sm_75", "sm_86", "sm_90"])
def test_any_hints_find_a_kernel_for_low_bit_weights_and_groups(arch):
    generator = random.Random(arch)
    planned = 0
    for _ in range(1000):
        text, form = plan_text(generator), generator.choice(grouped_inputs.FORMS)
        with torch.device("meta"):
            call = grouped_inputs.arguments_of(form, 3, *(generator.choice([2, 200, 4096]) for _ in range(3)))
            call |= generator.choice([{}, {"offsets": torch.empty(3, dtype=I32)}])
        if "offsets" not in call:
            call = {name: value[0] if name.split("_")[-1] in ("b", "b2") else value for name, value in call.items()}
        planned += is_planned(text, partial(torch_gemm.explain, **call, arch=arch))
    assert planned > 100


OPTIONS = {
    "alpha": [0, 2, 0.5, 2**40, float("nan"), True, 1j],
    "beta": [0, -1, 0.5, float("inf")],
    "activation": ["relu", "swiglu", "", "GELU", "x" * 10000, "é" * 200],
    "out_dtype": [*DTYPES, torch.bool, torch.complex64, torch.int64],
    "a_format": ["int4", "uint4", "fp4"],
    "b_format": ["int4", ""],
    "scale_block": [128, 1, -128, 2**40],
    "split_k": [2, 0, -1, 256, 2**32 + 1],
    "split_k_mode": ["cluster", "none", "\n"],
}
OF_GEMM_ALONE = {"out_format": ["int4", "int8"], "interleave": [32, 64, -32, 2**32 + 32]}
TENSORS = ["a", "b", "c", "bias", "scale_a", "scale_b", "zero_a", "b_sums"]


def spoiled_call(seed, device):
    generator = random.Random(seed)
    op = generator.choice([torch_gemm.gemm, torch_gemm.gemm, torch_gemm.gemm_quant])
    options, tensors = OPTIONS, TENSORS
    if op is torch_gemm.gemm:
        options, tensors = options | OF_GEMM_ALONE, [*tensors, "out_scale", "out_zero"]
    dtype = generator.choice([BF16, I8, U8, E4M3, F64])
    arguments = {
        "a": torch.zeros(4, 32, dtype=dtype, device=device),
        "b": torch.zeros(32, 6, dtype=dtype, device=device),
    }
    for name in generator.sample([*options, *tensors], generator.randint(1, 3)):
        if name in options:
            arguments[name] = generator.choice(options[name])
        else:
            shape = generator.choices([0, 1, 1, 4, 6, 32], k=generator.choice([0, 1, 1, 2, 2, 3]))
            own = generator.choice([dtype, F32, F32, I32, torch.bool, torch.int64, torch.complex64])
            arguments[name] = torch.zeros(shape, dtype=own, device=device)
    return described(lambda: op(**arguments))


def described(call):
    result = outcome(call)
    if isinstance(result, str):
        return result
    return [(tensor.shape, tensor.dtype) for tensor in (result if isinstance(result, (tuple, list)) else [result])]


OF_WEIGHTS = {
    "b_format": ["int4", "uint4", "fp4", "fp12", "nf4", None],
    "scale_block": [0, 16, 32, 48, 128, 256, -16],
    "epilogue": ["v1;y;relu 0", "v1;y;tensor 0;add 0 1", "v1;y;number 0;mul 0 1", "v1;y;even 0", "v1", "v2;y", "y"],
    "epilogue_numbers": [[], [2.0], [1.0] * 17],
    "plan": ["thin", "sm90:swap=0", "sm80", "dp4a"],
} | {name: OPTIONS[name] for name in ("activation", "out_dtype")}


def spoiled_call_on_weights(seed, device):
    """Of a 4-bit weight, or of a grouped product with any weight."""
    generator = random.Random(seed)
    groups = generator.choice([(), (2,)])
    tensors = ["a", "b", "bias", "scale_a", "scale_b", "zero_b", "scale_b2", "epilogue_args"]
    with torch.device(device):
        arguments = {"a": torch.zeros(4, 32, dtype=BF16), "b": torch.zeros(*groups, 32, 6, dtype=BF16)}
        if not groups or generator.random() < 0.5:
            arguments |= {"b": torch.zeros(*groups, 16, 6, dtype=U8), "b_format": "uint4", "scale_block": 16}
            arguments["scale_b"] = torch.ones(*groups, 2, 6)
            if generator.random() < 0.3:
                arguments |= {"a": arguments["a"].to(E4M3), "b_format": "fp4", "scale_block": 32}
                arguments["scale_b"] = torch.ones(*groups, 1, 6)
            elif generator.random() < 0.3:
                arguments |= {"b": torch.zeros(*groups, 48, 6, dtype=U8), "b_format": "fp12", "scale_block": 0}
                arguments["scale_b"] = torch.ones(*groups, 1, 6)
        if groups:
            arguments["offsets"], tensors = torch.zeros(2, dtype=I32), [*tensors, "offsets", "a_rows"]
        for name in generator.sample([*OF_WEIGHTS, *tensors], generator.randint(1, 2)):
            if name in OF_WEIGHTS:
                arguments[name] = generator.choice(OF_WEIGHTS[name])
                continue
            shape = generator.choices([0, 1, 2, 2, 4, 6, 6, 32], k=generator.choice([0, 1, 1, 2, 2, 3]))
            tensor = torch.zeros(
                shape, dtype=generator.choice([BF16, F32, F32, I32, U8, E4M3, torch.int64, torch.bool])
            )
            arguments[name] = [tensor] if name == "epilogue_args" else tensor
    return described(lambda: (torch.ops.tgemm.grouped_gemm if groups else gemm)(**arguments))


def spoiled_sinks(seed, device):
    generator = random.Random(seed)
    sinks = ["store 1", "store 2", "sum 1", "mean 0", "amin 2", "max 1", "argmin 0", "logsumexp 0"] * 3 + [
        "sum 9",
        "neg 0",
        "max",
    ]
    first, second = generator.choice(["neg 0", "even 0", "constant 1"]), generator.choice(["exp 1", "add 0 1"])
    text = ";".join(["v2;y", first, second, *generator.choices(sinks, k=generator.randint(0, 5))])
    shapes = generator.choice([(4, 8), (8,), (2, 0, 8)]), generator.choice([(8, 6), (8, 6), (8, 3), (8, 0), (8,)])
    a, b = (torch.zeros(shape, dtype=BF16, device=device) for shape in shapes)
    return described(lambda: torch.ops.tgemm._gemm_results(a, b, epilogue=text))


def spoiled_other_weights(seed, device):
    generator = random.Random(seed)

    def tensor(*shapes):
        return torch.zeros(generator.choice(shapes), dtype=generator.choice([BF16] * 8 + [F32, U8]), device=device)

    others = [tensor((8, 6), (8, 6), (8, 6), (8, 2), (8, 0), (4, 6), (6,), ()) for _ in range(generator.randint(1, 4))]
    choices = [{}, {}, {"activation": "swiglu"}, {"bias": tensor((6,))}, {"c": tensor((4, 6))}, {"rms_epsilon": 1.0}]
    a, b, options = tensor((4, 8), (4, 8), (2, 4, 8), (8,)), tensor((8, 6)), generator.choice(choices)
    return described(lambda: torch.ops.tgemm._gemm_results(a, b, other_weights=others, **options))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("spoiled", [spoiled_call, spoiled_call_on_weights, spoiled_sinks, spoiled_other_weights])
def test_spoiled_calls_end_as_on_meta(device, spoiled):
    expected = {seed: spoiled(seed, "meta") for seed in range(10000)}
    refused = [seed for seed, result in expected.items() if isinstance(result, str)]
    assert 5000 < len(refused) < 9500
    # On CUDA, each call that is accepted would compile a kernel.
    for seed in refused if device == "cuda" else expected:
        assert spoiled(seed, device) == expected[seed], seed
