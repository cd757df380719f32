"""What a checkpoint's `quantization_config` says that its tensors do not, and what it may not say."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_gemm.checkpoints.published import CHECKPOINT_FORMATS
from torch_gemm.checkpoints.reading import format_implied_by
from torch_gemm.formats.base import Tensors
from torch_gemm.ops.calls import SCALE_BLOCK

Settings = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    group_size: int | None = None
    checkpoint_format: str | None = None

    def reading_of(self, path: str, tensors: Tensors, precision: str | None) -> Settings:
        """The keywords of `Linear.from_quantized`, for the layer at `path`."""
        return {"precision": precision, "group_size": self.group_size, "checkpoint_format": self.checkpoint_format}


@dataclass(frozen=True)
class _CompressedTensors(Scheme):
    groups: tuple[Settings, ...] = ()

    def reading_of(self, path: str, tensors: Tensors, precision: str | None) -> Settings:
        group = max(self.groups, key=lambda group: _closeness(group["targets"], path))
        weights, inputs = group["weights"], group.get("input_activations")
        size = (weights.get("group_size") or 0) if weights.get("strategy") != "block" else None
        precision = precision or _precision_of(weights, inputs, tensors)
        return {"precision": precision, "group_size": None if precision in ("fp8", "int8", "fp8_block") else size}


def _closeness(targets: list[str], path: str) -> int:
    """A layer's name counts before a pattern, and that before its class."""
    patterns = [target.removeprefix("re:") for target in targets if target.startswith("re:")]
    return 3 if path in targets else 2 if any(re.match(each, path) for each in patterns) else int("Linear" in targets)


def _precision_of(weights: Settings, inputs: Settings | None, tensors: Tensors) -> str:
    """Inputs keep 16 bits wherever ours would be other than the checkpoint's."""
    is_float, size = weights.get("type") == "float", max(weights.get("group_size") or 0, 0)
    same_inputs = inputs is not None and inputs["num_bits"] == 8 and (inputs.get("type") == "float") == is_float
    if weights["num_bits"] == 4 and is_float:
        implied = str(format_implied_by(tensors).precision)
        return "mxfp4_fp8" if same_inputs and implied == "mxfp4_weight" else implied
    if weights["num_bits"] == 4:
        takes_fp8 = inputs is not None and inputs.get("type") == "float" and size % SCALE_BLOCK == 0
        return "int4_fp8" if takes_fp8 else "int4_weight"
    name = "fp8" if is_float else "int8"
    if not same_inputs or size or not weights.get("symmetric", True) or "weight" not in tensors:
        return f"{name}_weight"
    return "fp8_block" if is_float and weights.get("strategy") == "block" else name


def scheme_of(settings: Settings | None) -> Scheme:
    if settings is None:
        return Scheme()
    method = (
        "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else settings.get("quant_method")
    )
    method = getattr(method, "value", method)
    if method not in _READERS:
        raise ValueError(
            f"tgemm: the checkpoint is quantised by {method}, expected {', '.join(_READERS)}. Load the float model "
            "with a precision instead"
        )
    for name, value in settings.items():
        if value and ("rotat" in name or "hadamard" in name or name == "transform_config"):
            raise ValueError(f"tgemm: the checkpoint has {name}: rotations of a layer's inputs are not supported")
    return _READERS[method](settings)


def _expect(what: str, value: Any, *expected: Any) -> None:
    if value not in expected:
        raise ValueError(f"tgemm: the checkpoint's {what} is {value!r}, expected {' or '.join(map(repr, expected))}")


def _gptq(settings: Settings) -> Scheme:
    _expect("number of bits", settings.get("bits"), 4, 8)
    format = (
        "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format") or settings.get("format")
    )
    _expect("checkpoint_format", format or "gptq", *CHECKPOINT_FORMATS)
    # `dynamic` gives single layers other groups, which their g_idx shows.
    return Scheme(None if settings.get("dynamic") else settings.get("group_size"), format or "gptq")


def _awq(settings: Settings) -> Scheme:
    _expect("number of bits", settings.get("bits", settings.get("w_bit")), 4)
    _expect("version", str(settings.get("version") or settings.get("format") or "gemm").lower(), "gemm")
    return Scheme(settings.get("group_size", settings.get("q_group_size")))


def _fp8(settings: Settings) -> Scheme:
    _expect("weight_block_size", list(settings.get("weight_block_size") or []), [SCALE_BLOCK] * 2, [])
    return Scheme()


def _modelopt(settings: Settings) -> Scheme:
    _expect("quant_algo", settings.get("quant_algo"), "NVFP4", "FP8")
    return Scheme()


def _compressed_tensors(settings: Settings) -> Scheme:
    _expect("sparse format", (settings.get("sparsity_config") or {}).get("format", "dense"), "dense")
    groups = tuple(group for group in (settings.get("config_groups") or {}).values() if group.get("weights"))
    for group in groups:
        _expect("number of bits", group["weights"]["num_bits"], 4, 8)
        _expect("block_structure", list(group["weights"].get("block_structure") or []), [SCALE_BLOCK] * 2, [])
        if "marlin" in (format := group.get("format") or settings.get("format") or ""):
            raise ValueError(f"tgemm: the checkpoint's format is {format!r}, expected weights that are not shuffled")
    return _CompressedTensors(groups=groups) if groups else Scheme()


_READERS: dict[str, Callable[[Any], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scheme(),
}
