"""Our quantizer for diffusers, whose loader walks through one file's tensors at a time."""

from pathlib import Path
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from torch_gemm.integrations.checkpoint import Checkpoint
from torch_gemm.integrations.config import TgemmConfig
from torch_gemm.integrations.loading import Loading, refuse_disk


class TgemmQuantizer(DiffusersQuantizer):
    quantization_config: Any
    is_trainable, is_compileable, is_serializable = False, True, True
    supports_parallel_loading, use_keep_in_fp32_modules = False, True

    def __init__(self, quantization_config: Any, **_: Any) -> None:
        super().__init__(quantization_config, pre_quantized=False)
        self.loading: Any = None
        self.to_save: dict[str, Tensor] | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        refuse_disk(device_map)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """The list is corrected once the model is known, before the loader reads it."""
        self.keys, self.files = loaded_keys, checkpoint_files
        return self.keys

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        config: Any = self.quantization_config
        beside = {file.name: str(file) for file in Path(self.files[0]).parent.iterdir()}
        self.loading = Loading(model, config, Checkpoint(self.files, config.stored, beside.get), lambda key: key)
        self.parameters = {key: name for name, weights in self.loading.stored.items() for key in weights[0].keys}
        self.parameters |= dict.fromkeys(self.loading.unused_keys)
        self.keys[:] = [*(key for key in self.keys if key not in self.parameters), *self.loading.stored]

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """An empty tensor of a weight's shape stands for all of its stored ones, and gets its type and device."""
        names = {
            self.parameters[key] for key in state_dict.keys() & self.parameters.keys()
        } & self.loading.stored.keys()
        floats = {key: tensor for key, tensor in state_dict.items() if key not in self.parameters}
        return floats | {name: torch.empty(self.loading.shapes[name], device="meta") for name in names}

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, state_dict: Any, **_: Any
    ) -> bool:
        return param_name in self.loading.stored or param_name in self.loading.to_quantize

    def create_quantized_param(self, model: Any, value: Tensor, name: str, device: Any, *_: Any, **__: Any) -> Any:
        loading, (path, own), device = self.loading, name.rsplit(".", 1), torch.device(device)
        if name in loading.to_quantize:
            weight = loading.quantize(name, value.to(device))
        elif loading.can_keep(name):
            weight = loading.read(name, device, value.dtype)
        else:
            weight = loading.floats_of(name, loading.stored.pop(name)[0], device, value.dtype)
        setattr(model.get_submodule(path), own, torch.nn.Parameter(weight, requires_grad=False))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        loading, self.loading, self.quantization_config = self.loading, None, TgemmConfig()
        del model.is_quantized, model.quantization_method, self.keys, self.parameters
        set_quantization_config(model, None)
        loading.finish()
        return model

    def get_state_dict_and_metadata(self, state_dict: Any, safe_serialization: bool = False) -> tuple[Any, Any]:
        if self.to_save is None:
            raise RuntimeError("tgemm: the class's save_pretrained was called, expected the converted model's own")
        return self.to_save, {}


def set_quantization_config(model: Any, settings: dict[str, Any] | None) -> None:
    rest = {key: value for key, value in model.config.items() if key != "quantization_config"}
    rest |= {} if settings is None else {"quantization_config": settings}
    model._internal_dict = FrozenDict(rest)  # type: ignore[no-untyped-call]
