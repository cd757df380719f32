"""A checkpoint's config, and its tensors on the meta device. No weight is read or fetched."""

import os
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors.torch import _TYPES
from torch import Tensor


def config_and_tensors(model: str) -> tuple[Any, dict[str, Tensor]]:
    """For floats, the config alone is enough."""
    config = transformers.AutoConfig.from_pretrained(model)
    return config, _stored_tensors(model) if getattr(config, "quantization_config", None) else _float_tensors(config)


def _stored_tensors(model: str) -> dict[str, Tensor]:
    hub = huggingface_hub
    files = (hub.get_local_safetensors_metadata if os.path.isdir(model) else hub.get_safetensors_metadata)(model)
    types = _TYPES | {"F8_E8M0": torch.uint8}
    entries = (entry for file in files.files_metadata.values() for entry in file.tensors.items())
    return {name: torch.empty(entry.shape, dtype=types[entry.dtype], device="meta") for name, entry in entries}


def _float_tensors(config: Any) -> dict[str, Tensor]:
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    flipped = {f"{path}.weight" for path, layer in model.named_modules() if isinstance(layer, transformers.Conv1D)}
    return {name: x.t() if name in flipped else x for name, x in model.state_dict().items()}
