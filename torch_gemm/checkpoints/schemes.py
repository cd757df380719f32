"""What a checkpoint's `quantization_config` says that its tensors do not, and what it may not say."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_gemm.checkpoints.published import CHECKPOINT_FORMATS

Settings = dict[str, Any]

OWN_METHOD = "tgemm"
# Of a saved folder. Version 1 named no method, and had floats beside our tensors.
FOLDER_VERSION = 2
_SECONDS_FOR_A_PATTERN = 1


@dataclass(frozen=True)
class Group:
    """One way in which the config says that some layers are quantised."""

    bits: int
    is_float: bool
    # How many inputs share a scale: 0 for all, and None if the config does not say.
    size: int | None = None
    # How many outputs do.
    rows: int = 1
    # Whether `inputs` is known, as compressed-tensors has it. Where it is None, they are not quantised.
    tells_inputs: bool = False
    inputs: Settings | None = None
    targets: tuple[str, ...] = ()

    def __str__(self) -> str:
        scales = f"blocks of {self.rows}x{self.size}" if self.rows > 1 else f"groups of {self.size or 'a channel'}"
        return f"{'fp' if self.is_float else 'int'}{self.bits}" + f" in {scales}" * (self.size is not None)


@dataclass(frozen=True)
class Scheme:
    method: str | None = None
    # None of them means that the tensors alone tell.
    groups: tuple[Group, ...] = ()
    # "gptq", "gptq_v2", or AWQ's "gemv".
    checkpoint_format: str | None = None
    # What no layer of ours uses, and saving writes back.
    kv_cache_scheme: Settings | None = None
    input_activations: Settings = field(default_factory=dict)


def closest(groups: Sequence[Group], names: Iterable[str]) -> Group:
    """Of the groups that a layer's tensors fit. Its name counts before a pattern, and that before its class."""
    if len({repr(replace(group, targets=())) for group in groups}) == 1:
        return groups[0]
    return max(groups, key=lambda group: max(_closeness(group.targets, name) for name in names))


def _closeness(targets: Sequence[str], name: str) -> int:
    import regex  # unlike `re`, it can give up. transformers and diffusers both depend on it

    for pattern in (target.removeprefix("re:") for target in targets if target.startswith("re:")):
        try:
            if name not in targets and regex.match(pattern, name, timeout=_SECONDS_FOR_A_PATTERN):
                return 2
        except (regex.error, TimeoutError) as error:
            raise ValueError(f"tgemm: the checkpoint's targets have the pattern {pattern!r}: {error}") from None
    return 3 if name in targets else int("Linear" in targets)


def scheme_of(settings: Any) -> Scheme:
    if settings is None:
        return Scheme()
    _get({"quantization_config": settings}, "quantization_config", dict)
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if not isinstance(method, str) or (method := getattr(method, "value", method)) not in _READERS:
        raise ValueError(
            f"tgemm: the checkpoint is quantised by {method}, expected a quant_method of {', '.join(_READERS)}. Load "
            "the float model with a precision instead"
        )
    for name, value in settings.items():
        if value and ("rotat" in name or "hadamard" in name or name == "transform_config"):
            raise ValueError(f"tgemm: the checkpoint has {name}: rotations of a layer's inputs are not supported")
    return replace(_READERS[method](settings), method=method)


def _get(settings: Settings, name: str, kind: type, default: Any = ...) -> Any:
    """A field that is null has its default. One without a default must be there."""
    value = settings.get(name)
    if value is None and default is not ...:
        return default
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is int):
        raise ValueError(f"tgemm: the checkpoint's {name} is {value!r}, expected a value of type {kind.__name__}")
    return value


def _one_of(settings: Settings, name: str, *expected: Any, default: Any = ...) -> Any:
    value = _get(settings, name, type(expected[0]), default)
    if (value := value.lower() if isinstance(value, str) else value) not in expected:
        raise ValueError(f"tgemm: the checkpoint's {name} is {value!r}, expected {' or '.join(map(repr, expected))}")
    return value


def _first_of(settings: Settings, *names: str) -> str:
    """The one of a field's names that the config uses."""
    return next((name for name in names if settings.get(name) is not None), names[0])


def _entries(settings: Settings, name: str) -> list[Settings]:
    entries = _get(settings, name, dict, {})
    return [_get({f"{name}[{key!r}]": entry}, f"{name}[{key!r}]", dict) for key, entry in entries.items()]


def _group_size(settings: Settings) -> int | None:
    size = _get(settings, _first_of(settings, "group_size", "q_group_size"), int, None)
    if size is not None and size < -1:
        raise ValueError(f"tgemm: the checkpoint's group_size is {size}, expected a size, or -1 for a whole channel")
    return size and max(size, 0)


def _in_blocks(group: Group, settings: Settings, name: str) -> Group:
    block = _get(settings, name, list, None)
    if block and (len(block) != 2 or not all(type(size) is int and size > 0 for size in block)):
        raise ValueError(f"tgemm: the checkpoint's {name} is {block!r}, expected two sizes")
    return replace(group, rows=block[0], size=block[1]) if block else group


def _with_overrides(settings: Settings, name: str) -> tuple[Group, ...]:
    """Which layers an override is for shows in their tensors, so its pattern is never run."""
    _one_of(settings, _first_of(settings, "bits", "w_bit"), 4, 8)
    return tuple(
        Group(_get(each, _first_of(each, "bits", "w_bit"), int), False, _group_size(each))
        for each in (settings | override for override in [{}, *_entries(settings, name)])
    )


def _gptq(settings: Settings) -> Scheme:
    if settings.get("adapter") or settings.get("is_marlin_format"):
        name = "adapter" if settings.get("adapter") else "is_marlin_format"
        raise ValueError(f"tgemm: the checkpoint has {name}, expected plain GPTQ weights")
    labels = [name for name in ("checkpoint_format", "format") if settings.get(name) is not None]
    formats = {_one_of(settings, name, *CHECKPOINT_FORMATS) for name in labels}
    if len(formats) > 1:
        raise ValueError("tgemm: the checkpoint's checkpoint_format and format name two versions of GPTQ, expected one")
    # Version 1 is older than the field.
    return Scheme(groups=_with_overrides(settings, "dynamic"), checkpoint_format=formats.pop() if formats else "gptq")


def _awq(settings: Settings) -> Scheme:
    _one_of(settings, _first_of(settings, "bits", "w_bit"), 4)
    version = _one_of(settings, _first_of(settings, "version", "format"), "gemm", "gemv", default="gemm")
    return Scheme(groups=_with_overrides(settings, "dynamic"), checkpoint_format="gemv" if version == "gemv" else None)


def _auto_round(settings: Settings) -> Scheme:
    versions = {"auto_round:auto_gptq": "gptq", "auto_round": "gptq_v2", "auto_round:gptqmodel": "gptq_v2"}
    others = ("auto_round:auto_awq", "auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")
    packing = _one_of(settings, "packing_format", *versions, *others, default="auto_round:auto_gptq")
    is_integer = _get(settings, "data_type", str, "int").startswith("int")
    groups = _with_overrides(settings, "extra_config") if is_integer else ()
    return Scheme(groups=groups, checkpoint_format=versions.get(packing))


def _fp8(settings: Settings) -> Scheme:
    """Beside blocks, it may have one scale a tensor, and experts in fp4."""
    return Scheme(groups=(_in_blocks(Group(8, True), settings, "weight_block_size"), Group(8, True, 0), Group(4, True)))


def _modelopt(settings: Settings) -> Scheme:
    if "SVD" in (algorithm := _get(settings, "quant_algo", str, "")):
        raise ValueError(f"tgemm: the checkpoint's quant_algo is {algorithm!r}, expected one without low-rank factors")
    cache = settings.get("kv_cache_scheme")
    return Scheme(kv_cache_scheme={"strategy": "tensor"} | cache if isinstance(cache, dict) else None)


def _compressed_tensors(settings: Settings) -> Scheme:
    _one_of(_get(settings, "sparsity_config", dict, {}), "format", "dense", default="dense")
    groups = []
    for entry in _entries(settings, "config_groups"):
        if "marlin" in (format := _get(entry, "format", str, _get(settings, "format", str, ""))):
            raise ValueError(f"tgemm: the checkpoint's format is {format!r}, expected weights that are not shuffled")
        if weights := _get(entry, "weights", dict, None):
            groups.append(
                _group_of(weights, _get(entry, "input_activations", dict, None), _get(entry, "targets", list))
            )
    return Scheme(groups=tuple(groups), kv_cache_scheme=_get(settings, "kv_cache_scheme", dict, None))


def _group_of(weights: Settings, inputs: Settings | None, targets: list[Any]) -> Group:
    bits, kind = _one_of(weights, "num_bits", 4, 8), _one_of(weights, "type", "int", "float", default="int")
    if inputs is not None:
        _get(inputs, "num_bits", int)
    names = tuple(_get({"target": target}, "target", str) for target in targets)
    group = Group(bits, kind == "float", _group_size(weights) or 0, 1, True, inputs, names)
    return _in_blocks(group, weights, "block_structure")


def _own(settings: Settings) -> Scheme:
    if (version := _get(settings, "format_version", int)) != FOLDER_VERSION:
        raise ValueError(
            f"tgemm: format_version is {version}, expected {FOLDER_VERSION}. A later torch_gemm may read it"
        )
    cache, inputs = _get(settings, "kv_cache_scheme", dict, None), _get(settings, "input_activations", dict, {})
    return Scheme(kv_cache_scheme=cache, input_activations=inputs)


_READERS: dict[str, Callable[[Any], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scheme(),
    "fbgemm_fp8": lambda _: Scheme(),
    OWN_METHOD: _own,
}
