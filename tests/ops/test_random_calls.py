"""Seeded random calls over the whole contract, against the float64 reference."""

import hypothesis
import hypothesis.strategies as st
import torch

from tests.support import (
    CLUSTERS,
    DTYPES,
    F32,
    I32,
    LAYOUTS,
    OPERAND_PAIRS,
    OUTPUTS,
    SPLIT_MODES,
    TILES,
    as_output,
    check,
    check_out,
    each,
    gemm,
    operands,
    powers_of_two,
    surrounded,
    tile_hint,
    whole,
)

SIZES = st.sampled_from([1, 2, 7, 16, 63, 64, 65, 128, 129, 200, 256, 257, 400])

# Each example compiles a kernel, so a failure is not shrunk.
SETTINGS = hypothesis.settings(
    max_examples=8,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)


@st.composite
def calls(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    torch.manual_seed(draw(st.integers(0, 1000)))
    m, n, k = draw(SIZES), draw(SIZES), draw(SIZES | st.sampled_from([0, 900]))
    batch = one_of((), (), (2,), (2, 3))
    a, b = operands(m, n, k, one_of(*OPERAND_PAIRS), one_of(*LAYOUTS), batch, draw(st.booleans()))
    if batch and draw(st.booleans()):
        b = b[0]
    out = one_of(*OUTPUTS)
    rows, columns = [(), (m,), (*batch, m, 1)], [(), (n,), (*batch, 1, n)]
    optional = {
        "c": lambda: surrounded(whole(*batch, m, n, dtype=one_of(*DTYPES)), aligned=draw(st.booleans()))[0],
        "bias": lambda: whole(n, dtype=one_of(F32, I32)),
        "scale_a": lambda: powers_of_two(*one_of(*rows)),
        "scale_b": lambda: powers_of_two(*one_of(*columns)),
        "out_scale": lambda: powers_of_two(*one_of((), (n,), (m, 1))),
        "alpha": lambda: one_of(2, -0.5),
        "beta": lambda: one_of(0, 3, 0.25),
        "activation": lambda: "relu",
        "split_k": lambda: draw(st.integers(1, 8)),
        "split_k_mode": lambda: one_of(*SPLIT_MODES),
        "fast_accum": lambda: True,
        "batch_invariant": lambda: True,
        "plan": lambda: tile_hint(one_of(*TILES), one_of(*CLUSTERS)),
    }
    if not a.dtype.is_floating_point:
        optional["zero_a"] = lambda: whole(*one_of(*rows), dtype=I32)
    if isinstance(out, str) or not out.is_floating_point:
        optional["out_zero"] = lambda: whole(1, dtype=I32)
    return a, b, {name: make() for name, make in optional.items() if draw(st.booleans())} | as_output(out)


@each("seed", range(16))
def test_random_calls(device, seed):
    @hypothesis.seed(seed)
    @SETTINGS
    @hypothesis.given(calls(), st.booleans(), st.booleans())
    def run(call, transposed, aligned):
        a, b, arguments = call
        result = check(a, b, **arguments)
        check_out(a, b, transposed, aligned, **arguments)
        on_meta = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in arguments.items()}
        meta = gemm(a.to("meta"), b.to("meta"), **on_meta)
        assert (meta.shape, meta.stride(), meta.dtype) == (result.shape, result.stride(), result.dtype)

    run()
