"""What `save_pretrained` needs to know of a transformers model."""

from typing import Any

from torch_gemm.integrations.saving import wrap_save_pretrained


def correct_saving(modeling_utils: Any) -> None:
    wrap_save_pretrained(modeling_utils.PreTrainedModel, _rearranged_names)


def _rearranged_names(model: Any) -> list[str]:
    """Patterns of the weights that transformers splits or reorders into their publisher's form. Scales would not be."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    return [name for each in converters for name in each.target_patterns]
