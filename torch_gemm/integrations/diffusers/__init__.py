"""diffusers, whose `save_pretrained` must write a converted model under its original's names."""

from typing import Any

from torch_gemm.integrations.saving import wrap_save_pretrained


def correct_saving(modeling_utils: Any) -> None:
    wrap_save_pretrained(modeling_utils.ModelMixin)
