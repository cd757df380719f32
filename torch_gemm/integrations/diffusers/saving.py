"""What saving needs to know of a diffusers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_gemm.integrations.config import TgemmConfig
from torch_gemm.integrations.diffusers.quantizer import TgemmQuantizer, set_quantization_config
from torch_gemm.integrations.folder import Folder


def reader_of(model: Any) -> None:
    """diffusers does not read compressed-tensors' format."""


@contextmanager
def set_up_to_save(model: Any, folder: Folder) -> Iterator[dict[str, Any]]:
    config, quantizer = model.config, vars(model).get("hf_quantizer")
    model.hf_quantizer = TgemmQuantizer(TgemmConfig())
    model.hf_quantizer.to_save = folder.tensors
    set_quantization_config(model, folder.settings)
    try:
        yield {}
    finally:
        model._internal_dict, model.hf_quantizer = config, quantizer
        if quantizer is None:
            del model.hf_quantizer
