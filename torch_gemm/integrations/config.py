"""`TgemmConfig`, which leads the loaders of transformers and diffusers to our quantizers."""

import copy
import enum
import functools
import pkgutil
from dataclasses import dataclass, field
from typing import Any

from torch_gemm._imports import when_imported
from torch_gemm.checkpoints.schemes import OWN_METHOD, Settings
from torch_gemm.convert.conversion import Filter
from torch_gemm.formats import format_named


class Method(str, enum.Enum):
    """diffusers asks a method for its value."""

    TGEMM = OWN_METHOD


@dataclass
class TgemmConfig:
    """A `quantization_config` for the `from_pretrained` of transformers and diffusers. The keywords are `convert`'s.

    Args:
        precision: A float checkpoint is quantised to it, a layer at a time. A quantised one keeps its bits, and by
            default runs in the precision that it was made for.
    """

    precision: str | None = None
    filter: Filter | None = field(default=None, kw_only=True)
    quantize_head: bool = field(default=False, kw_only=True)
    batch_invariant: bool = field(default=False, kw_only=True)
    group_size: int | None = field(default=None, kw_only=True)
    fuse: bool = field(default=True, kw_only=True)
    # The `quantization_config` of the checkpoint that is being loaded.
    stored: Settings | None = field(default=None, init=False, repr=False)

    quant_method = Method.TGEMM

    def __post_init__(self) -> None:
        format_named(self.precision).checked_group_size(self.group_size)
        _come_before_the_checkpoint_s_method()

    @classmethod
    def from_dict(cls, settings: Settings) -> "TgemmConfig":
        """For a folder whose config names tgemm."""
        return cls().for_checkpoint(settings)

    def to_dict(self) -> Settings:
        return {"quant_method": OWN_METHOD}

    def for_checkpoint(self, settings: Any) -> "TgemmConfig":
        config = copy.copy(self)
        config.stored = settings.to_dict() if hasattr(settings, "to_dict") else settings
        return config


def register_with_transformers(auto: Any) -> None:
    _register(auto, "torch_gemm.integrations.transformers.quantizer:TgemmQuantizer")


def register_with_diffusers(auto: Any) -> None:
    _register(auto, "torch_gemm.integrations.diffusers.quantizer:TgemmQuantizer")


def _register(auto: Any, quantizer: str) -> None:
    """The quantizer imports much of its library, which is not whole yet."""
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[OWN_METHOD] = TgemmConfig
    auto.AUTO_QUANTIZER_MAPPING[OWN_METHOD] = lambda *args, **kwargs: pkgutil.resolve_name(quantizer)(*args, **kwargs)


@functools.cache
def _come_before_the_checkpoint_s_method() -> None:
    """Both libraries give a quantised checkpoint to its own method, and have no way for a caller to name another.

    These wrappers change only a call that has a `TgemmConfig`.
    """

    def in_transformers(modeling: Any) -> None:
        choose = modeling.get_hf_quantizer

        @functools.wraps(choose)
        def get_hf_quantizer(config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(asked, TgemmConfig):
                both = config, config.get_text_config(decoder=True)
                found = [vars(each).pop("quantization_config", None) for each in both]
                asked = asked.for_checkpoint(found[1] if found[0] is None else found[0])
            return choose(config, asked, *args, **kwargs)

        modeling.get_hf_quantizer = get_hf_quantizer

    def in_diffusers(modeling: Any) -> None:
        merge = modeling.DiffusersAutoQuantizer.merge_quantization_configs

        def merge_quantization_configs(stored: Any, asked: Any) -> Any:
            return asked.for_checkpoint(stored) if isinstance(asked, TgemmConfig) else merge(stored, asked)

        modeling.DiffusersAutoQuantizer.merge_quantization_configs = staticmethod(merge_quantization_configs)

    when_imported("transformers.modeling_utils", in_transformers)
    when_imported("diffusers.models.modeling_utils", in_diffusers)
