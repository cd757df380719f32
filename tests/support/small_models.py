"""transformers' architectures at toy sizes, and an MLP in plain PyTorch."""

import copy

import torch
import transformers
from torch import nn

import torch_gemm
from tests.support import BF16, each
from torch_gemm.nn.linear import is_conv1d, is_linear
from torch_gemm.tuning.warmup import layer_calls

PRECISIONS = [None, "fp8", "int8", "fp8_block"]
# Of a toy model's result. e4m3 keeps 4 bits of each operand, and int8 about 7.
TOLERANCES = {None: 0.02, "fp8": 0.12, "fp8_block": 0.12, "int8": 0.04}
LOW_BIT = ["int8_weight", "fp8_weight", "int4_weight", "mxfp4_weight", "nvfp4_weight", "int4_fp8"]
LOW_BIT += ["fp12_weight", "mxfp4_fp8"]
# These are of a result against that of the dequantised weights.
TOLERANCES |= dict.fromkeys(LOW_BIT, TOLERANCES[None]) | dict.fromkeys(("int4_fp8", "mxfp4_fp8"), TOLERANCES["fp8"])

each_precision = each("precision", PRECISIONS)
each_8_bits = each("precision", PRECISIONS[1:])
each_low_bit = each("precision", LOW_BIT)

# The MLP's width is no multiple of a block of scales.
_SIZES = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 32}
CONFIGS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3"), _DECODER),
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 4},
    "gpt_neox": _SIZES,
    "opt": {"hidden_size": 128, "ffn_dim": 320, "num_hidden_layers": 2, "num_attention_heads": 4},
    "falcon": {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
    "bert": _SIZES,
    "distilbert": {"dim": 128, "hidden_dim": 320, "n_layers": 2, "n_heads": 4},
}
_EXPERTS = _DECODER | {"intermediate_size": 128, "num_experts_per_tok": 2}
_SHARED = {"num_experts": 4, "moe_intermediate_size": 256}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
MIXTURES = {
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen2_moe": _EXPERTS | _SHARED | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": _EXPERTS | _SHARED,
    "deepseek_v3": _EXPERTS
    | _LATENT
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "moe_intermediate_size": 128}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "intermediate_size": 96},
    "llama4_text": _EXPERTS | {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "olmoe": _SIZES | {"num_experts": 4, "num_experts_per_tok": 2},
}
VOCABULARY = 96


def transformer(kind="llama", dtype=BF16, **changes):
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    settings = CONFIGS.get(kind, _DECODER) | special | {"vocab_size": VOCABULARY, "use_cache": False} | changes
    auto = transformers.AutoModelForMaskedLM if "bert" in kind else transformers.AutoModelForCausalLM
    return auto.from_config(transformers.AutoConfig.for_model(kind, **settings), dtype=dtype).eval()


def mixture(kind, dtype=torch.float32, **changes):
    """With experts that matter to the result. In float32, rounding does not change a router's choice."""
    model = transformer(kind, dtype, **MIXTURES[kind] | changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".experts." in name or name.endswith(("gate.weight", "router.weight")):
                parameter.normal_(0, 0.1)
    return model


def tokens(batch=2, length=9):
    return torch.randint(1, VOCABULARY, (batch, length))


@torch.no_grad()
def logits(model, ids):
    return model(ids).logits


class GatedMlp(nn.Module):
    def __init__(self, width=256, hidden=320, bias=True, dtype=BF16):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, hidden, bias, dtype=dtype) for _ in range(2))
        self.down_proj = nn.Linear(hidden, width, bias, dtype=dtype)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def plain_mlp(width=256, hidden=320):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(), nn.Linear(hidden, width)).to(BF16).eval()


def rows(*shape, width=256, dtype=BF16):
    return torch.randn(*shape, width).to(dtype)


def fused_activations(model):
    return list({call.module: call.activation for call in layer_calls(model) if call.activation}.values())


def converted_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, torch_gemm.nn.Linear)}


@torch.no_grad()
def with_rounded_weights(model, precision, group_size=None):
    """A float copy whose layers, but for the head, hold the values that `precision` gives them."""
    twin = copy.deepcopy(model)
    head = twin.get_output_embeddings() if hasattr(twin, "get_output_embeddings") else None
    for layer in twin.modules():
        if is_linear(layer) and layer is not head:
            values = torch_gemm.nn.Linear.from_float(layer, precision, group_size=group_size).dequantized()
            layer.weight.copy_(values.t() if is_conv1d(layer) else values)
    return twin


def assert_near(actual, expected, precision=None):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.double() - expected.double()).norm() <= TOLERANCES[precision] * expected.double().norm()


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """The names of the ops that run inside it."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs)


def ops_in(function, *arguments):
    with torch.no_grad(), Calls() as calls:
        function(*arguments)
    return calls.names
