"""The models whose files each release stores. Pickles name these classes, so they keep their module and their code."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torch_gemm
from tests.support import BF16, F32, I8
from tests.support.small_models import GatedMlp, mixture, plain_mlp, transformer

WIDTH = 32
LOW_BIT = ["int8_weight", "fp8_weight", "int4_weight", "mxfp4_weight", "nvfp4_weight", "int4_fp8"]
calls = []


class Counted(nn.Module):
    """A gated MLP with a side effect. Its up layer comes before its gate, and no name says which is which."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        calls.append(1)
        return self.c(self.a(x) * F.silu(self.b(x)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)
        self.factor = 0.5

    def forward(self, x):
        return x + self.factor * self.fc2(self.act(self.fc1(x)))


class Masked(Residual):
    def forward(self, x, mask=None):
        y = self.fc2(self.act(self.fc1(x)))
        return y if mask is None else y * mask


class Reader(Residual):
    def forward(self, x):
        return self.fc1(x) @ self.fc2.weight.t()


class Routed(nn.Module):
    """Sends row i to the experts i and i + 1 of four."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x):
        ids = (torch.arange(x.size(0), device=x.device)[:, None] + torch.arange(2, device=x.device)) % 4
        return self.experts(x, ids, x[:, :2].sigmoid())


class First(nn.Module):
    """Calls a module of transformers on a sequence."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        y = self.module(x[None])
        return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)


def soft_cap(y):
    return 4 * torch.tanh(y / 4)


class BareOps(nn.Module):
    def forward(self, x):
        q, scale = torch_gemm.quantize(x, I8)
        y = torch_gemm.reduce(torch_gemm.gemm(q, q[:2].t())[None], scale_a=scale, out_dtype=BF16, alpha=0.5)
        y = torch_gemm.gemm(y, x[:2], x, beta=2.0, activation="relu", plan="sm90:tile=64x32,swap=0,cluster=1x1")
        ends = torch.arange(1, 3, dtype=torch.int32)
        z = torch_gemm.grouped_gemm(x, x[:2, :, None] * x[:2, None], ends, epilogue=soft_cap)
        return torch_gemm.gemm(y[:, :2], x[:2], epilogue=lambda y, z, by: z + by * soft_cap(y), epilogue_args=(z, 0.25))


def mlps():
    """A gate that ends inside a block of scales, and a plain MLP."""
    return nn.Sequential(GatedMlp(WIDTH, 144), plain_mlp(WIDTH, 32))


def own_mlps():
    return nn.Sequential(Counted(), Residual(), Masked(), Reader()).to(BF16)


def encoder():
    return nn.Sequential(First(nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True)), nn.Linear(WIDTH, WIDTH)).to(
        BF16
    )


_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.15}


def language_model(kind):
    if kind == "gpt2":
        return transformer(kind, n_embd=WIDTH, n_layer=1, n_positions=16, initializer_range=0.15)
    sizes = _SIZES | {"intermediate_size": 64, "head_dim": 16}
    if kind in ("llama", "phi3", "bert"):
        return transformer(kind, **sizes, max_position_embeddings=16)
    return mixture(kind, F32, **sizes, moe_intermediate_size=64, intermediate_size_mlp=64)


def blocks():
    """Parts of transformers' models, whose pickles depend little on its version."""
    llama, phi3, gpt2, bert = map(language_model, ("llama", "phi3", "gpt2", "bert"))
    t5 = transformers.models.t5.modeling_t5.T5LayerFF(transformers.T5Config(d_model=WIDTH, d_ff=64))
    mlps = [llama.model.layers[0].mlp, phi3.model.layers[0].mlp, gpt2.transformer.h[0].mlp, t5.to(BF16)]
    return nn.Sequential(*mlps, First(bert.bert.encoder.layer[0]))


def mixtures():
    experts = [language_model(kind).model.layers[0].mlp.experts for kind in ("qwen3_moe", "gpt_oss")]
    llama4 = language_model("llama4_text").model.layers[0].feed_forward
    return nn.Sequential(*map(Routed, experts), First(llama4)).to(BF16)


def single_layers():
    """Built converted: GPTQ with zero points and `desc_act`, a function, a fed pair and a layer of experts."""
    words = torch.randint(-(2**31), 2**31, (WIDTH // 8 + 2, WIDTH), dtype=torch.int32)
    gptq = torch_gemm.nn.Linear.from_quantized(
        qweight=words[2:],
        qzeros=words[:2, : WIDTH // 8],
        scales=torch.rand(2, WIDTH).half() / 16,
        g_idx=torch.randperm(WIDTH) // 16,
        checkpoint_format="gptq_v2",
    )
    first = torch_gemm.nn.Linear(WIDTH, 64, dtype=BF16, precision="fp8_block", activation="swiglu")
    second = torch_gemm.nn.Linear(64, WIDTH, dtype=BF16, precision="fp8_block", activation=soft_cap)
    first.feed(second)
    stacks = torch.randn(4, 128, WIDTH).to(BF16), torch.randn(4, WIDTH, 64).to(BF16)
    return nn.Sequential(gptq, first, second, Routed(torch_gemm.nn.Experts.from_float(*stacks, "int4_weight")))


# Each name's builder and precision. A model whose name says so is calibrated before it is stored.
MODELS = {
    "float": (mlps, None),
    **{precision: (mlps, precision) for precision in ("fp8", "int8", "fp8_block", *LOW_BIT)},
    **{f"{precision} calibrated": (mlps, precision) for precision in ("fp8", "int8")},
    "own float": (own_mlps, None),
    "own int4": (own_mlps, "int4_weight"),
    "own int8 calibrated": (own_mlps, "int8"),
    "encoder": (encoder, "int8"),
    "blocks float": (blocks, None),
    "blocks int8 calibrated": (blocks, "int8"),
    "mixtures float": (mixtures, None),
    "mixtures fp8": (mixtures, "fp8"),
    "mixtures mxfp4": (mixtures, "mxfp4_weight"),
    "single layers": (single_layers, None),
}
FOLDERS = {
    "llama-int4": ("llama", {"precision": "int4_weight", "group_size": 32}),
    "llama-nvfp4": ("llama", {"precision": "nvfp4_weight"}),
    "gpt2-int8-calibrated": ("gpt2", {"precision": "int8"}),
    "qwen3_moe-int4": ("qwen3_moe", {"precision": "int4_weight"}),
    "gpt_oss-mxfp4": ("gpt_oss", {"precision": "mxfp4_weight"}),
}


def new_model(name):
    build, precision = MODELS[name]
    return build().eval() if build is single_layers else torch_gemm.convert(build().eval(), precision)
