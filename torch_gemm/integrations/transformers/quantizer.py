"""transformers' loader fills a placeholder for each layer to be quantised, which then makes way for ours."""

import copy
import logging
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import WeightConverter
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_gemm.checkpoints import published
from torch_gemm.checkpoints.schemes import Scheme
from torch_gemm.convert.conversion import Conversion
from torch_gemm.convert.report import TIED, Reason
from torch_gemm.formats.base import is_wide_float
from torch_gemm.integrations.transformers import stored_experts
from torch_gemm.integrations.transformers.checkpoint import quantized_layers
from torch_gemm.integrations.transformers.experts import projections_of, take_experts, weights_of_experts
from torch_gemm.integrations.transformers.placeholders import Placeholder
from torch_gemm.nn.experts import Experts
from torch_gemm.nn.linear import Linear, LinearFromConv1D, is_conv1d, shape_of

_METHOD = "tgemm"
_IN_FLOATS = Reason("not quantised, as the checkpoint has it in floats", level=logging.INFO)


class Request(QuantizationConfigMixin):
    """What `from_pretrained` was asked for, in the form that leads transformers to `_Quantizer`."""

    quant_method: Any = _METHOD

    def __init__(self, scheme: Scheme, key_mapping: dict[str, str] | None, **options: Any) -> None:
        self.scheme, self.key_mapping, self.options = scheme, key_mapping, options

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("tgemm: the device_map has 'disk', expected the model to fit in GPU and CPU memory")

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For `device_map="auto"`."""
        return self.element_sizes.get(param_name, param.element_size())

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        request: Any = self.quantization_config
        self.options, self.scheme = request.options, request.scheme
        self.element_sizes: dict[str, float] = {}
        self.loaded: set[Module] = set()
        linear, self.stored_experts = quantized_layers(model, checkpoint_files, request.key_mapping)
        stored = linear | self.stored_experts
        precision, filter = self.options["precision"], self.options["filter"]
        if stored and self.options["group_size"] is not None:
            raise ValueError("tgemm: group_size is given, but a quantised checkpoint keeps its own groups")

        plan = Conversion(model, False, None)
        plan.choose_layers(None if stored else precision, filter, self.options["quantize_head"])
        experts = cast(Any, plan.extensions[0]).precisions
        self.report, tied = plan.report, {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.paths = {path for layer in (*plan.precisions, *experts) for path in plan.paths[layer]}
        if stored or precision:
            self.report.taken = 0
        for layer, paths in plan.paths.items():
            if paths[0] in self.stored_experts:
                self._await_quantized_experts(model, paths, layer, layer in experts)
            elif experts.get(layer):
                self._await_float_experts(model, paths, layer)
            elif paths[0] in stored:
                self._await_quantized(model, paths, layer, stored[paths[0]], layer in plan.precisions)
            elif plan.precisions.get(layer) and not any(f"{path}.weight" in tied for path in paths):
                self._await_floats(model, paths, layer)
            elif (stored and layer in experts) or (layer in plan.precisions and (stored or plan.precisions[layer])):
                self.report.left[_IN_FLOATS if stored else TIED] += paths
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """Published experts arrive as they are stored. Those that we saved have floats beside them, to be joined."""
        if all(published.OWN + "precision" in tensors for tensors in self.stored_experts.values()):
            return conversions
        return [
            each
            for each in conversions
            if not isinstance(each, WeightConverter) or not any("experts" in name for name in each.target_patterns)
        ]

    def _await_float_experts(self, model: Any, paths: list[str], module: Any) -> None:
        options = [self.options[name] for name in ("precision", "group_size", "batch_invariant")]
        empty = copy.deepcopy(module)
        take_experts(empty, *options)
        size = sum(tensor.nbytes for tensor in empty.state_dict().values()) / weights_of_experts(module)
        self.element_sizes |= {f"{paths[0]}.{name}": size for name in projections_of(module)}

        def build(tensors: dict[str, Tensor]) -> Module:
            module.load_state_dict(tensors, assign=True)
            take_experts(module, *options)
            return cast(Module, module)

        self._await(model, paths, module, module.state_dict(keep_vars=True), build)

    def _await_quantized_experts(self, model: Any, paths: list[str], module: Any, is_taken: bool) -> None:
        stored = self.stored_experts[paths[0]]
        if not is_taken:
            raise ValueError(
                f"tgemm: the filter or the model's own code leaves {paths[0]}, which the checkpoint has quantised"
            )
        if published.OWN + "precision" in stored:
            stored = module.state_dict(keep_vars=True) | {
                k: x for k, x in stored.items() if k.startswith(published.OWN)
            }

        def read(name: str, tensors: dict[str, Any], original: Any) -> Linear:
            if tensors.keys() != {"weight"} or not is_wide_float(tensors["weight"]):
                return self._read(f"{paths[0]}.{name}", tensors, original)
            filled = copy.deepcopy(original)
            filled.load_state_dict({"weight": tensors["weight"].to(original.weight.dtype)}, assign=True)
            return Linear.from_float(filled)

        def build(tensors: dict[str, Tensor]) -> Module:
            stored_experts.fill(module, tensors, read, self.options["precision"], self.options["batch_invariant"])
            return cast(Module, module)

        self._await(model, paths, module, stored, build)

    def _await_floats(self, model: Any, paths: list[str], layer: Any) -> None:
        options = {name: self.options[name] for name in ("precision", "group_size", "batch_invariant")}
        empty = Linear.from_float(layer, **options)
        size = sum(tensor.nbytes for name, tensor in empty.state_dict().items() if name != "bias")
        self.element_sizes[f"{paths[0]}.weight"] = size / max(layer.weight.numel(), 1)

        def build(tensors: dict[str, Tensor]) -> Module:
            filled = copy.deepcopy(layer)
            filled.load_state_dict(tensors, assign=True)
            return Linear.from_float(filled, **options)

        self._await(model, paths, layer, layer.state_dict(keep_vars=True), build)

    def _await_quantized(
        self, model: Any, paths: list[str], layer: Any, stored: dict[str, Tensor], is_taken: bool
    ) -> None:
        def build(tensors: dict[str, Tensor]) -> Module:
            ours = self._read(paths[0], tensors, layer)
            if is_taken:
                return ours
            # It is a subclass, or the filter leaves it.
            values = ours.dequantized().to(layer.weight.dtype)
            floats = {"weight": values.t().contiguous() if is_conv1d(layer) else values, "bias": ours.bias}
            layer.load_state_dict({name: floats[name] for name in layer.state_dict()}, assign=True)
            return cast(Module, layer)

        bias = {} if layer.bias is None else {"bias": layer.bias.detach()}
        self._await(model, paths, layer, stored | bias, build)

    def _read(self, path: str, tensors: dict[str, Any], original: Any) -> Linear:
        dtype, bias = original.weight.dtype, tensors.pop("bias", None)
        # Some of GPTQ's writers give every layer a bias, of zeros.
        bias = None if bias is None or (original.bias is None and not bias.any()) else bias.to(dtype)
        options = {"dtype": dtype, "batch_invariant": self.options["batch_invariant"]}
        (outputs, inputs), kind = shape_of(original), LinearFromConv1D if is_conv1d(original) else Linear
        if precision := published.own_precision(tensors):
            if self.options["precision"] not in (None, precision):
                raise ValueError(f"tgemm: the layer was saved in {precision!r}, expected {self.options['precision']!r}")
            layer = kind(inputs, outputs, bias is not None, "meta", precision=precision, **options)
            layer.load_state_dict(tensors | ({} if bias is None else {"bias": bias}), assign=True)
        else:
            reading = self.scheme.reading_of(path, published.with_own_names(tensors), self.options["precision"])
            layer = kind.from_quantized(**tensors, bias=bias, **reading, **options)
        if (layer.out_features, layer.in_features) != (outputs, inputs):
            raise ValueError(
                f"tgemm: the weight is {layer.out_features}x{layer.in_features}, expected {outputs}x{inputs}"
            )
        return layer

    def _await(
        self, model: Any, paths: list[str], layer: Any, tensors: dict[str, Tensor], build: Callable[..., Module]
    ) -> None:
        weights = sum(tensor.numel() for tensor in layer.parameters() if tensor.dim() == 3)

        def swap(loaded: dict[str, Tensor]) -> None:
            try:
                new = build(loaded)
            except (ValueError, RuntimeError) as error:
                raise type(error)(f"{error} (loading {paths[0]})") from None
            # Or transformers would initialise them, as it does what a checkpoint lacks.
            for part in (new, *new.parameters(), *new.buffers()):
                vars(part)["_is_hf_initialized"] = True
            for path in paths:
                model.set_submodule(path, new)
            if isinstance(new, Linear):
                self.loaded.add(new)
                self.report.taken += new.in_features * new.out_features
            elif isinstance(new, Experts):
                self.loaded.add(new)
                self.report.taken += weights if new.precision else 0

        placeholder = Placeholder(tensors, swap)
        for path in paths:
            model.set_submodule(path, placeholder)

    def finish(self, model: Any) -> None:
        """Once nothing is missing. It leaves a model like any that went through `convert`."""
        # With a quantiser, some releases of transformers compare no shapes.
        others = {name for name, module in model.named_modules() if module not in self.loaded}
        for name, tensor in model.state_dict().items():
            if name.rpartition(".")[0] in others and tensor.shape != self.shapes.get(name, tensor.shape):
                raise ValueError(
                    f"tgemm: the checkpoint's {name} has shape {list(tensor.shape)}, expected {list(self.shapes[name])}"
                )
        precisions = {str(layer.precision) for layer in self.loaded if layer.precision}
        rest = Conversion(model, self.options["batch_invariant"], None)
        rest.choose_layers(None, lambda path, layer: path in self.paths and layer not in self.loaded, False)
        self.loaded = set()  # so that a gate and its up layer are freed once they are joined
        rest.finish(self.options["fuse"])
        del model.hf_quantizer, model.quantization_method, model.is_quantized, model.config.quantization_config
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        self.report.log(" and ".join(sorted(precisions)) or None)
