"""What saving needs to know of a transformers model."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key

from torch_gemm.integrations.config import TgemmConfig
from torch_gemm.integrations.folder import Folder
from torch_gemm.integrations.transformers.quantizer import TgemmQuantizer


class _Reader:
    """transformers' way from a model's names back to its publisher's, and what its loader needs."""

    def __init__(self, model: Any) -> None:
        usual, loaded = (
            get_model_conversion_mapping(model, add_legacy=False),
            getattr(model, "_weight_conversions", None),
        )
        used = [each for each in usual if not isinstance(each, PrefixChange)] if loaded is None else loaded
        self.renamings: Any = [each.reverse_transform() for each in reversed(used) if isinstance(each, WeightRenaming)]
        self.converters = [each.reverse_transform() for each in usual if isinstance(each, WeightConverter)]
        self.model = model

    def is_rearranged(self, name: str) -> bool:
        return any(converter.rename_source_key(name)[1] for converter in self.converters)

    def stored(self, path: str) -> str:
        return str(rename_source_key(f"{path}.weight", self.renamings, [])[0]).removesuffix(".weight")

    def of_single_experts(self, name: str) -> list[str]:
        patterns = next((each.target_patterns for each in self.converters if each.rename_source_key(name)[1]), [])
        return [found[1] for pattern in patterns if (found := re.search(r"\*\.(\w+)\.weight", pattern))]

    def needs_weight(self, paths: list[str]) -> bool:
        """Some models, such as T5, initialise a layer from its parent, which transformers does even as it loads."""
        if not paths:
            return False
        with torch.device("meta"):
            twin = type(self.model)(copy.deepcopy(self.model.config))
        for path, module in twin.named_modules():
            vars(module).pop("_is_hf_initialized", None)
            if path in paths:
                del module.weight
        try:
            twin.initialize_weights()
        except AttributeError:
            return True
        return False


def reader_of(model: Any) -> _Reader:
    return _Reader(model)


@contextmanager
def set_up_to_save(model: Any, folder: Folder) -> Iterator[dict[str, Any]]:
    """Gives more arguments for `save_pretrained`. Our own format keeps the model's names."""
    before = [(each, dict(vars(each))) for each in (model, model.config)]
    model.hf_quantizer = TgemmQuantizer(TgemmConfig())
    model.hf_quantizer.to_save = folder.tensors
    if folder.settings:
        model.config.quantization_config = folder.settings
    try:
        yield {"save_original_format": False} if folder.has_own_tensors else {}
    finally:
        for (holder, state), name in zip(before, ("hf_quantizer", "quantization_config"), strict=True):
            vars(holder).pop(name, None)
            vars(holder).update({name: state[name]} if name in state else {})
