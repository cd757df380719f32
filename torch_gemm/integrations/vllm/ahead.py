"""`python -m torch_gemm warmup`: a checkpoint's layers as vLLM joins them, from its config and its tensors' shapes.

A layer that vLLM builds otherwise is no fault. The engine compiles what it still lacks before it serves.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_gemm.checkpoints.layers import Expected, read_layer
from torch_gemm.checkpoints.schemes import Scheme, scheme_of
from torch_gemm.formats import FLOATS, FORMATS
from torch_gemm.formats.base import Format, Weight, ceil_div, is_wide_float
from torch_gemm.formats.stacks import fitted
from torch_gemm.integrations.transformers.shapes import config_and_tensors
from torch_gemm.integrations.vllm.products import ACTIVATIONS, experts_run, linear_runs
from torch_gemm.nn.functional import Projection
from torch_gemm.tuning.rehearsal import Run, calls_of, prepare, token_counts
from torch_gemm.tuning.tune import tune

# The batch sizes of vLLM's CUDA graphs, by default.
CAPTURED = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))

_JOINED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "w2": "down_proj"}
_JOINED |= dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj")
# The tensors that stack all experts, by their suffixes, under the names of a single layer's.
_STACKED = {"": "weight", "_bias": "bias", "_blocks": "weight_packed", "_scales": "weight_scale"}
_SCALE = 1 + 2**-10 + 2**-20  # no narrower type holds it, as none holds a real one
_GPTQ_SYMMETRIC = {4: 0x77777777, 8: 0x7F7F7F7F}

Layers = dict[str, dict[str, Tensor]]


def warm_up(model: str, precision: str | None, max_tokens: int, arch: str | None, tunes: bool) -> int:
    """Gives how many kernels the engine's layers can need."""
    if (tunes or not arch) and not torch.cuda.is_available():
        raise RuntimeError(
            f"tgemm: {'--tune' if tunes else 'warmup without --arch'} needs a CUDA GPU, and PyTorch finds none"
        )
    counts = token_counts(max_tokens, beyond=True)
    runs = runs_of(model, precision, "cuda" if tunes or not arch else "cpu")
    if tunes:
        tune(lambda: [run(tokens) for tokens in CAPTURED if tokens <= max_tokens for run in runs])
    return prepare(calls_of(runs), counts, arch)


def runs_of(model: str, precision: str | None, device: str) -> list[Run]:
    config, tensors = config_and_tensors(model)
    settings = getattr(config, "quantization_config", None)
    if settings and precision:
        raise ValueError(f"tgemm: {model} is quantised already, expected no --precision")
    text = config.get_text_config()
    dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    reader = _Reader(scheme_of(settings), FORMATS[precision], dtype, device)
    layers = _layers_in(tensors, text.hidden_size)
    return list(_runs(layers, reader, text))


def _layers_in(tensors: dict[str, Tensor], hidden: int) -> Layers:
    """Of stacked experts it gives the first."""
    layers: Layers = defaultdict(dict)
    for key, x in tensors.items():
        if stack := re.fullmatch(rf"(.*experts)\.(gate_up_proj|down_proj)({'|'.join(_STACKED)})", key):
            x = x[0].flatten(1) if x.dim() == 4 else x[0]
            is_flipped = not stack[3] and x.size(int(stack[2] == "gate_up_proj")) != hidden
            layers[f"{stack[1]}.0.{stack[2]}"][_STACKED[stack[3]]] = x.t() if is_flipped else x
        else:
            path, _, name = key.rpartition(".")
            layers[path][name] = x
    return {path: own for path, own in layers.items() if any("weight" in name and own[name].dim() == 2 for name in own)}


class _Reader:
    """Makes a weight that has a layer's form, and made-up values."""

    def __init__(self, scheme: Scheme, wanted: Format, dtype: torch.dtype, device: str) -> None:
        self.scheme, self.wanted, self.dtype, self.device = scheme, wanted, dtype, device

    def joined(self, parts: Layers, stays_in_floats: bool = False) -> tuple[Format, Weight, Tensor | None]:
        formats, weights = zip(*(self._read(path, own, stays_in_floats) for path, own in parts.items()), strict=True)
        sizes = [len(weight.values) for weight in weights]
        fields: Any = [
            None if each[0] is None else torch.cat([x.view(torch.uint8) for x in each]).view(each[0].dtype)
            for each in list(zip(*(weight.map(Tensor.contiguous) for weight in weights), strict=True))[:4]
        ]
        has_bias = any("bias" in own for own in parts.values())
        bias = torch.zeros(sum(sizes), dtype=self.dtype, device=self.device) if has_bias else None
        return formats[0], Weight(*fields)._replace(group_size=weights[0].group_size), bias

    def _read(self, path: str, shapes: dict[str, Tensor], stays_in_floats: bool) -> tuple[Format, Weight]:
        if "weight" in shapes and is_wide_float(shapes["weight"]):
            format = FLOATS if stays_in_floats or self.wanted.obstacle(shapes["weight"].size(1)) else self.wanted
            weight = format.fit(format.quantize(shapes["weight"].to(self.dtype), None), self.dtype, gated=False)
            return format, weight.map(partial(torch.empty_like, device=self.device))
        unread = ("bias", "g_idx", "weight_g_idx", "weight_shape")
        is_packed = any(x.dtype == torch.int32 for x in shapes.values())
        tensors = {name: self._made_up(name, x, is_packed) for name, x in shapes.items() if name not in unread}
        expected = Expected(*self._shape_of(shapes), [path])
        if "weight_packed" in tensors:
            tensors["weight_shape"] = torch.tensor(expected[:2], device="cpu")
        format, weight, _ = read_layer(tensors, expected, self.scheme, None)
        return format, format.fit(weight, self.dtype, gated=False)

    def _shape_of(self, tensors: dict[str, Tensor]) -> tuple[int, int]:
        """A packed weight's bits are those of the first of the config's groups that its scales fit."""
        if "qweight" in tensors:
            words, outputs = tensors["qweight"], tensors["scales"].size(1)
            per_word = outputs // tensors["qzeros"].size(1)
            return outputs, len(words) * (per_word if words.size(1) == outputs else 1)
        values = tensors.get("weight_packed", tensors.get("weight", torch.empty(0, 0)))
        if values.dtype != torch.int32:
            return len(values), values.size(1) * (2 if values.dtype == torch.uint8 else 1)
        sizes = [(32 * values.size(1) // group.bits, group.size) for group in self.scheme.groups]
        columns = tensors["weight_scale"].size(-1)
        return len(values), next((k for k, size in sizes if ceil_div(k, size or k) == columns), sizes[0][0])

    def _symmetric_zeros(self) -> int:
        """For GPTQ, as vLLM takes no other."""
        version = self.scheme.checkpoint_format
        return _GPTQ_SYMMETRIC[self.scheme.groups[0].bits] if version == "gptq" else 0

    def _made_up(self, name: str, like: Tensor, is_packed: bool) -> Tensor:
        value = self._symmetric_zeros() if name == "qzeros" else _SCALE if like.is_floating_point() else 0
        # vLLM loads the scales of integer groups into the model's type.
        dtype = self.dtype if is_wide_float(like) and is_packed else like.dtype
        return torch.full_like(like, value, dtype=dtype, device=self.device)


def _runs(layers: Layers, reader: _Reader, config: Any) -> Iterator[Run]:
    joined: dict[str, Layers] = defaultdict(dict)
    for path, tensors in layers.items():
        parent, _, name = path.rpartition(".")
        joined[f"{parent}.{_JOINED.get(name, name)}"][path] = tensors
    distinct = {
        (re.sub(r"\.\d+\.", ".*.", name), repr(list(parts.values()))): (name, parts) for name, parts in joined.items()
    }
    invariant = os.environ.get("VLLM_BATCH_INVARIANT") == "1"
    for name, parts in distinct.values():
        stays = bool(re.search(r"(lm_head|embed_tokens|wte|gate|router)$", name))
        if re.search(r"experts\.\d+\.gate_up_proj$", name):
            down = joined[name.replace("gate_up_proj", "down_proj")]
            yield _experts(reader, [parts, down], config, invariant)
        elif not re.search(r"experts\.\d+\.down_proj$|(embeddings?|wpe)$", name):
            (format, weight, bias), gated = reader.joined(parts, stays), name.endswith("gate_up_proj")
            yield from linear_runs(format, format.laid_out(weight, gated), bias, reader.dtype, gated, invariant)


def _experts(reader: _Reader, projections: list[Layers], config: Any, invariant: bool) -> Run:
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    count = max(getattr(config, name, None) or 0 for name in names)

    def stack(x: Tensor) -> Tensor:
        return x.expand(count, *x.shape).contiguous()

    stacks = []
    for index, parts in enumerate(projections):
        format, weight, bias = reader.joined(parts)
        weight = format.laid_out(fitted(format, weight, reader.dtype).map(stack), gated=index == 0)
        stacks.append(Projection(weight, None if bias is None else stack(bias)))
    name = "swigluoai" if config.model_type == "gpt_oss" else getattr(config, "hidden_act", "silu")
    activation = ACTIVATIONS.get(name, "geglu_tanh")
    return experts_run(format, stacks[0], stacks[1], activation, config.num_experts_per_tok, reader.dtype, invariant)
