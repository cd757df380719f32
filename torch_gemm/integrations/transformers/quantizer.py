"""Our quantizer for transformers. Its loader gets one more converter, which stands for all quantised weights."""

import copy
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.hub import cached_file

from torch_gemm.integrations.checkpoint import Checkpoint
from torch_gemm.integrations.loading import Loading, refuse_disk


class TgemmQuantizer(HfQuantizer):
    is_trainable, is_compileable = False, True

    def __init__(self, quantization_config: Any, **_: Any) -> None:
        """The loader then reads each tensor only when it is asked to, in the type that the model is to have."""
        super().__init__(quantization_config, pre_quantized=False)
        self.loading: Any = None
        self.to_save: dict[str, Tensor] = {}

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        refuse_disk(device_map)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        self.model, self.files = model, checkpoint_files or []

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        if self.loading is not None or not hasattr(self, "model"):  # an adapter is being loaded
            return conversions
        config: Any = self.quantization_config
        checkpoint = Checkpoint(self.files, config.stored, partial(_side_file, self.model.name_or_path, self.files))
        self.conversions, names = conversions, _Names(self.model, conversions)
        self.loading = Loading(self.model, config, checkpoint, lambda key: names.of(key)[0])
        unused = {re.escape(key.rpartition(".")[2]) + "$" for key in self.loading.unused_keys}
        self.model._keys_to_ignore_on_load_unexpected = {
            *(self.model._keys_to_ignore_on_load_unexpected or ()),
            *unused,
        }
        return [_StoredWeights(self.loading, names), *conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return (self.loading and self.loading.bytes_for_each_value(param_name)) or param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.loading is not None and param_name in self.loading.to_quantize

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self.loading)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """The model keeps no trace of us but its layers, so it takes `.half()` and adapters as a converted one does."""
        loading, self.loading = self.loading, None
        del self.model, model.hf_quantizer, model.quantization_method, model.is_quantized
        del model.config.quantization_config
        model._weight_conversions = [each for each in self.conversions if each.was_used()]
        loading.finish()
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return self.to_save, {}


def _side_file(name_or_path: str, files: list[str], name: str) -> str | None:
    """Of a model from the hub only the weights have been fetched, to `cache/repository/snapshots/commit/subfolder`."""
    file = Path(files[0]).with_name(name)
    snapshot = next((folder for folder in file.parents if folder.parent.name == "snapshots"), None)
    if file.exists() or snapshot is None or Path(name_or_path).is_dir():
        return str(file) if file.exists() else None
    quiet = {f"_raise_exceptions_for_{each}": False for each in ("gated_repo", "missing_entries", "connection_errors")}
    where = {"revision": snapshot.name, "cache_dir": snapshot.parents[2]}
    return cached_file(name_or_path, str(file.relative_to(snapshot)), **where, **quiet)


class _Names:
    """transformers' way from a checkpoint's names to the model's."""

    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self.renamings = [copy.deepcopy(each) for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.prefix, self.own = model.base_model_prefix, dict.fromkeys(model.state_dict(), True)

    def of(self, key: str) -> tuple[str, str | None]:
        """With the pattern of the converter that splits, joins or reorders the tensor on the way."""
        name, pattern = rename_source_key(key, self.renamings, self.converters, self.prefix, self.own)
        return (key, None) if name not in self.own and key in self.own else (name, pattern)

    def renamed(self, key: str) -> str:
        """As a converter sees it."""
        return str(rename_source_key(key, self.renamings, [])[0])


class _Quantize(ConversionOps):
    def __init__(self, loading: Loading) -> None:
        self.loading = loading

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        tensors = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        return {
            name: self.loading.quantize(name, x) if name in self.loading.to_quantize else x
            for name, x in tensors.items()
        }


class _StoredWeights(WeightConverter):
    """Claims the tensors of each quantised weight for its parameter, and has them read in their own types."""

    def __init__(self, loading: Loading, names: _Names) -> None:
        super().__init__("tgemm", "tgemm", [_Quantize(loading)])
        self.loading, self.names = loading, names
        keys = ((name, key) for name, weights in loading.stored.items() for weight in weights for key in weight.keys)
        self.parameters = {names.renamed(key): name for name, key in keys}
        self.readers: dict[str, Callable[[], Tensor]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_StoredWeights":
        """The loader makes a copy for each key. One serves all."""
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        name = self.parameters.get(source_key)
        return (source_key, None) if name is None else (name, self.source_patterns[0])

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        """The loader's reader of any one tensor shows the parameter's device and type. A scale is the quickest."""
        if target_key not in self.readers or "scale" in source_key:
            self.readers[target_key] = future

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        like, loading = self.readers.pop(layer_name)(), self.loading
        weights = sorted(loading.stored.get(layer_name, ()), key=lambda weight: dot_natural_key(weight.key))
        patterns = [self.names.of(weight.key)[1] for weight in weights]
        if loading.can_keep(layer_name) and (not layer_name.endswith(".weight") or not any(patterns)):
            return {layer_name: loading.read(layer_name, like.device, like.dtype)}
        floats = [loading.floats_of(layer_name, weight, like.device, like.dtype) for weight in weights]
        if not any(patterns):
            return {layer_name: floats[0]}
        own: Any = copy.deepcopy(next(each for each in self.names.converters if patterns[0] in each.source_patterns))
        for weight, pattern, tensor in zip(weights, patterns, floats, strict=True):
            own.add_tensor(layer_name, weight.key, pattern, tensor.detach)
        converted: dict[str, Any] = own.convert(layer_name, *args, **kwargs)
        return converted
