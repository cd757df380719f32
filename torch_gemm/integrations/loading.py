"""What our quantizers for transformers and diffusers share.

The library builds the float model on the meta device, and walks through the checkpoint. Each layer that is to be
quantised becomes ours as its weight arrives, so whatever is missing stays the library's to initialise.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from torch_gemm.checkpoints import published
from torch_gemm.checkpoints.layers import Expected, Read, dequantized, read_layer
from torch_gemm.convert import report
from torch_gemm.convert.conversion import Conversion
from torch_gemm.convert.fusion import fuse_mlps
from torch_gemm.formats import format_named
from torch_gemm.formats.stacks import quantized_stack
from torch_gemm.integrations.checkpoint import Checkpoint, StoredWeight
from torch_gemm.integrations.config import TgemmConfig
from torch_gemm.integrations.folder import Unused
from torch_gemm.integrations.saving import attach_saver
from torch_gemm.integrations.transformers import stored_experts
from torch_gemm.integrations.transformers.experts import become_experts, holds_experts, projections_of
from torch_gemm.nn import Experts
from torch_gemm.nn.linear import Linear, LinearFromConv1D, is_conv1d, is_linear, shape_of
from torch_gemm.nn.weight import QuantizedWeight
from torch_gemm.ops.dtensors import is_dtensor

_TYPICAL = 1024  # of a layer's sizes
_IN_FLOATS = report.Reason("not quantised, as the checkpoint has it in floats", level=logging.INFO)
_DEQUANTIZED = report.Reason("dequantised, because no kernel serves the checkpoint's form")


def refuse_disk(device_map: Any) -> None:
    if isinstance(device_map, dict) and "disk" in device_map.values():
        raise ValueError("tgemm: the device_map has 'disk', expected the model to fit in GPU and CPU memory")


class Loading:
    def __init__(self, model: Any, config: TgemmConfig, checkpoint: Checkpoint, name_of: Callable[[str], str]) -> None:
        """`name_of` gives the model's name for a key of the checkpoint."""
        self.model, self.config, self.scheme = model, config, checkpoint.scheme
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        paths = dict(model.named_modules(remove_duplicate=False))

        def has(key: str) -> bool:
            return name_of(key) in self.shapes

        def is_in_model(path: str) -> bool:
            """Or directly below one of its modules, unless that is a list."""
            own = name_of(f"{path}.weight").rpartition(".")[0]
            parent = paths.get(own.rpartition(".")[0])
            return own in paths or not (parent is None or isinstance(parent, torch.nn.ModuleList))

        self.unused_keys = checkpoint.take_unused(has)
        self.unused = Unused({}, dict(self.scheme.input_activations), self.scheme.kv_cache_scheme)
        # By each parameter's name, all that makes it up, if any of that is quantised.
        self.stored: dict[str, list[StoredWeight]] = defaultdict(list)
        for weight in checkpoint.quantized_weights(has, is_in_model):
            self.stored[name_of(weight.key)].append(weight)
        self._add_float_parts(checkpoint, name_of)
        self._keep_unused(name_of, paths)
        if self.stored and config.group_size is not None:
            raise ValueError("tgemm: group_size is given, but a quantised checkpoint keeps its own groups")
        # A checkpoint may quantise its KV cache alone.
        if not self.stored and (self.scheme.groups or (self.scheme.method and not self.unused_keys)):
            raise ValueError(f"tgemm: the config's quant_method is {self.scheme.method!r}, but no weight is quantised")
        self.is_quantized, self.dequantized = bool(self.stored), list[str]()

        plan = Conversion(model, False, None)
        plan.choose_layers(None if self.stored else config.precision, config.filter, config.quantize_head)
        precisions = plan.precisions | cast(Any, plan.extensions[0]).precisions
        self.taken = {path for layer in precisions for path in plan.paths[layer]}
        # Which weights are tied shows only once they are loaded, so `finish` sees to those.
        tied = getattr(model, "all_tied_weights_keys", {})
        names = {
            f"{plan.paths[layer][0]}.{name}"
            for layer, precision in precisions.items()
            if precision and len(plan.paths[layer]) == 1
            for name in (projections_of(layer) if holds_experts(layer) else ["weight"])
        }
        self.to_quantize = names - {*tied, *tied.values()}

    def _add_float_parts(self, checkpoint: Checkpoint, name_of: Callable[[str], str]) -> None:
        """As when only some experts are quantised."""
        owners = {name.rpartition(".")[0] for name in self.stored}
        known = {weight.key for weights in self.stored.values() for weight in weights}
        for weight in checkpoint.float_weights() if owners else ():
            name = "" if weight.key in known else name_of(weight.key)
            if name in self.shapes and name.rpartition(".")[0] in owners:
                self.stored[name].append(weight)

    def _keep_unused(self, name_of: Callable[[str], str], paths: dict[str, Module]) -> None:
        """Under the model's names, as saving turns all of those back. An expert's keeps its number and its layer."""
        for key, tensor in self.unused_keys.items():
            path, _, name = key.rpartition(".")
            owner = name_of(f"{path}.weight").rpartition(".")[0]
            is_expert = owner in paths and holds_experts(paths[owner]) and (own := stored_experts.own_path(path))
            self.unused.tensors[f"{owner}.{own}.{name}" if is_expert else f"{owner}.{name}"] = tensor

    def bytes_for_each_value(self, name: str) -> float | None:
        """So that a `device_map` can be planned. None for a parameter that stays as it is."""
        path = name.rpartition(".")[0]
        if name in self.stored and path in self.taken:
            tensors = (x for weight in self.stored[name] for x in weight.tensors.values())
            return float(sum(x.nbytes for x in tensors) / max(self.shapes[name].numel(), 1))
        if name not in self.to_quantize:
            return None
        empty = torch.empty(_TYPICAL, _TYPICAL, dtype=torch.bfloat16, device="meta")
        parts = format_named(self.config.precision).quantize(empty, self.config.group_size)
        return sum(x.nbytes for x in parts.by_name().values()) / empty.numel()

    def quantize(self, name: str, floats: Tensor) -> Tensor:
        """Gives the parameter, which is in its place already."""
        path, _, own = name.rpartition(".")
        module, config = self.model.get_submodule(path), self.config
        with self._loading(name):
            if floats.shape != self.shapes[name]:
                return floats  # the library, or `finish`, says so
            if is_linear(module):
                module.weight = torch.nn.Parameter(floats, requires_grad=False)
                options: Any = {"batch_invariant": config.batch_invariant, "group_size": config.group_size}
                self.model.set_submodule(path, Linear.from_float(module, config.precision, **options))
            else:
                format = format_named(config.precision)
                if not isinstance(module, Experts):
                    become_experts(module, format, [], config.batch_invariant)
                size = format.checked_group_size(config.group_size)
                stack = quantized_stack(format, floats.mT if module.transposed else floats, size)
                module.store(own, module.as_weight(format, stack, floats.dtype))
        return cast(Tensor, getattr(self.model.get_submodule(path), own))

    def can_keep(self, name: str) -> bool:
        """Whether the parameter is one that `read` gives."""
        module = self.model.get_submodule(name.rpartition(".")[0])
        return holds_experts(module) or isinstance(module, Experts) or (is_linear(module) and name.endswith(".weight"))

    def read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Gives the parameter from its stored tensors. If it stays quantised, its layer is now ours."""
        path, _, own = name.rpartition(".")
        module = self.model.get_submodule(path)
        with self._loading(name):
            if is_linear(module):
                return self._read_linear(path, module, self.stored.pop(name)[0], device, dtype)
            if name in self.stored:  # both projections come at once
                if path not in self.taken:
                    raise ValueError("tgemm: the filter or the model's own code leaves these quantised experts")
                stored = [self.stored.pop(f"{path}.{each}", []) for each in projections_of(module)]

                def read(tensors: Any, expected: Expected) -> Read:
                    return self._read_layer(path, _on(device, tensors), expected)

                stored_experts.fill(module, stored, read, self.config, device, dtype)
                self.dequantized += [path] * (module.precision is None)
        return cast(Tensor, getattr(module, own))

    def floats_of(self, name: str, weight: StoredWeight, device: torch.device, dtype: torch.dtype) -> Tensor:
        """For an embedding, and for a weight that the library splits, joins or reorders."""
        with self._loading(name):
            expected = Expected(*_stored_shape(weight, self.shapes[name][-1]), [weight.key.removesuffix(".weight")])
            self.dequantized.append(name.rpartition(".")[0])
            return dequantized(*read_layer(_on(device, weight.tensors), expected, self.scheme, None)[:2]).to(dtype)

    def _read_linear(
        self, path: str, old: Any, stored: StoredWeight, device: torch.device, dtype: torch.dtype
    ) -> Tensor:
        is_own = published.own_precision(stored.tensors)
        tensors = _on(device, {name: x for name, x in stored.tensors.items() if not (is_own and name == "weight")})
        kind, bias = LinearFromConv1D if is_conv1d(old) else Linear, tensors.pop("bias", None)
        # Some of GPTQ's writers give every layer a bias, of zeros.
        bias = old.bias if bias is None or not bias.any() else torch.nn.Parameter(bias.to(dtype), requires_grad=False)
        if is_own:
            if self.config.precision not in (None, is_own):
                raise ValueError(f"tgemm: the layer was saved in {is_own!r}, expected {self.config.precision!r}")
            like = kind(*shape_of(old)[::-1], False, "meta", dtype, precision=is_own)
            format, weight = like.format, like.read(tensors, [])["weight"].stored
        else:
            names = stored.key.removesuffix(".weight"), path
            expected = Expected(*shape_of(old), names, _parts_of(path, shape_of(old)[0], self.model.config))
            format, weight, _ = self._read_layer(path, tensors, expected)
        if format.precision and path in self.taken:
            layer = kind.of(format, weight, bias, dtype, None, self.config.batch_invariant)
            self.model.set_submodule(path, layer)
            return layer.weight
        self.dequantized += [path] * (path in self.taken)
        old.bias, floats = bias, dequantized(format, weight).to(dtype)
        return floats.t().contiguous() if is_conv1d(old) else floats

    def _read_layer(self, path: str, tensors: dict[str, Tensor], expected: Expected) -> Read:
        read = read_layer(tensors, expected, self.scheme, self.config.precision)
        if read.input_activations and self.config.precision is None:
            self.unused.input_activations[path] = read.input_activations
        return read

    @contextmanager
    def _loading(self, name: str) -> Iterator[None]:
        path, _, own = name.rpartition(".")
        if is_dtensor(getattr(self.model.get_submodule(path), own)):
            raise ValueError(f"tgemm: {name} is sharded. Load the model without a TgemmConfig, and then convert it")
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"{error} (loading {path})") from None

    def finish(self) -> None:
        """It leaves a model like any that went through `convert`."""
        model, config = self.model, self.config
        # With a quantizer, transformers leaves the shapes to it.
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.shape != self.shapes.get(name, tensor.shape) and not isinstance(tensor, QuantizedWeight):
                raise ValueError(
                    f"tgemm: the checkpoint's {name} has shape {list(tensor.shape)}, expected {list(self.shapes[name])}"
                )
        for path, layer in model.named_modules():
            if isinstance(layer, Experts) and len({layer.stored(name)[0] for name in layer.weight_names}) > 1:
                raise ValueError(f"tgemm: the checkpoint lacks one of the projections of {path}")

        sizes = [(x.precision, x.numel()) for x in model.parameters() if isinstance(x, QuantizedWeight)]
        precisions, taken = sorted(dict(sizes)), sum(size for _, size in sizes)
        precision = None if self.is_quantized else config.precision
        rest = Conversion(model, config.batch_invariant, config.group_size)
        rest.choose_layers(precision, config.filter, config.quantize_head)
        log = rest.report
        log.left.pop(report.CONVERTED, None)
        log.bytes_before = sum(x.numel() * x.element_size() for x in (*model.parameters(), *model.buffers()))
        log.taken = taken + (0 if self.is_quantized else log.taken)
        if self.is_quantized:
            in_floats = (*rest.precisions, *cast(Any, rest.extensions[0]).precisions)
            paths = [path for layer in in_floats for path in rest.paths[layer] if path not in self.dequantized]
            log.left |= {reason: own for reason, own in ((_IN_FLOATS, paths), (_DEQUANTIZED, self.dequantized)) if own}
            del in_floats
        rest.finish(fuse=False)
        del rest  # it holds each gate and its up layer, which are to be freed as they are joined
        if config.fuse:
            fuse_mlps(model)
        attach_saver(model, self.unused)
        log.log(" and ".join(precisions) or precision)


def _on(device: torch.device, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies, so that no layer goes on mapping a file."""
    return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}


def _stored_shape(weight: StoredWeight, inputs: int) -> tuple[int, int]:
    tensors = weight.tensors
    if "qweight" in tensors:
        published.require(tensors, "scales")
        return tensors["scales"].size(-1), inputs
    published.require(tensors, name := "weight_packed" if "weight_packed" in tensors else "weight")
    return len(tensors[name]), tensors[name].size(-1) if tensors[name].is_floating_point() else inputs


def _parts_of(path: str, outputs: int, config: Any) -> list[int]:
    """Of a layer that is several side by side, each of which may have a scale of its own."""
    if path.endswith(".gate_up_proj"):
        return [outputs // 2] * 2
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    heads = getattr(config, "num_attention_heads", 0)
    shared = getattr(config, "num_key_value_heads", None) or heads
    if not path.endswith((".qkv_proj", ".W_pack")) or not heads or outputs % (heads + 2 * shared):
        return []
    return [outputs // (heads + 2 * shared) * count for count in (heads, shared, shared)]
