"""From a name on the hub, or a folder, to a converted transformers model."""

import copy
import os
from typing import Any

from torch_gemm.convert.conversion import Filter
from torch_gemm.integrations.config import TgemmConfig

# transformers' arguments that say where a model's files are.
_OF_THE_FILES = (
    "cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
    "trust_remote_code",
)  # fmt: skip
_REFUSED = ("quantization_config", "gguf_file", "tp_plan", "distributed_config")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    precision: str | None = None,
    *,
    filter: Filter | None = None,
    quantize_head: bool = False,
    batch_invariant: bool = False,
    group_size: int | None = None,
    fuse: bool = True,
    **transformers_arguments: Any,
) -> Any:
    """A converted model, of the class that its config names. The keywords are `TgemmConfig`'s, and transformers'."""
    options: Any = {"filter": filter, "quantize_head": quantize_head, "batch_invariant": batch_invariant, "fuse": fuse}
    request = TgemmConfig(precision, group_size=group_size, **options)
    if others := [name for name in _REFUSED if name in transformers_arguments]:
        raise ValueError(f"tgemm: from_pretrained was given {others[0]}, which it does not take")
    config, arguments = _config_of(name_or_path, transformers_arguments)
    wants_information = arguments.pop("output_loading_info", False)
    model, information = _class_of(config).from_pretrained(
        name_or_path, config=config, quantization_config=request, output_loading_info=True, **arguments
    )
    # The config names the very class that was saved, so nothing should be missing. Encoders often drop their pooler.
    missing = {key for key in information["missing_keys"] if "pooler" not in key.split(".")}
    if lacking := sorted({*missing, *(key for key, *_ in information["mismatched_keys"])}):
        more = f" and {len(lacking) - 3} more" * (len(lacking) > 3)
        raise ValueError(f"tgemm: {name_or_path} lacks {', '.join(lacking[:3])}{more}, which would be left random")
    return (model, information) if wants_information else model


def _config_of(name_or_path: str | os.PathLike[str], arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the arguments that are not the config's."""
    from transformers import AutoConfig, PreTrainedConfig

    given = arguments.pop("config", name_or_path)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), arguments
    kept = {name: arguments.pop(name) for name in ("dtype", "torch_dtype") if name in arguments}
    config, unused = AutoConfig.from_pretrained(given, return_unused_kwargs=True, **arguments)
    return config, {name: value for name, value in arguments.items() if name in unused or name in _OF_THE_FILES} | kept


def _class_of(config: Any) -> Any:
    import transformers

    name = (config.architectures or [""])[0]
    # Code that comes with the checkpoint.
    for auto, source in getattr(config, "auto_map", {}).items():
        if auto.startswith("AutoModel") and str(source).endswith(f".{name}") and hasattr(transformers, auto):
            return getattr(transformers, auto)
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(
            f"tgemm: the config's architectures are {config.architectures}, expected a model class of transformers"
        )
    return kind
