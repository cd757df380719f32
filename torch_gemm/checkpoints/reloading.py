"""A state dict's tensors as the new weight of a quantised layer. The layer's `own` weight says what may come."""

from typing import Any

import torch

from torch_gemm.checkpoints.published import GROUP_SIZE, ORDER
from torch_gemm.checkpoints.reading import read_weight
from torch_gemm.checkpoints.state_dicts import form_of, key_of, refuse_casts, weight_in
from torch_gemm.formats.base import STORED_NAMES, Format, Tensors, Weight, described
from torch_gemm.ops.dtensors import is_dtensor


def reloaded_matrix(
    format: Format, own: Weight, given: Tensors, missing: list[str], dtype: torch.dtype, gated: bool
) -> Weight:
    """It adds to `missing` what it takes from `own`: an 8-bit weight and its scales may come in two calls."""
    if format.feeds:
        refuse_casts(given, {"weight": own.values})
        # A weight that came later would pass for an uncalibrated one.
        if "channel_scale" in given and "weight" not in given:
            raise ValueError("tgemm: channel_scale comes without its weight. Load all the files as one dictionary")
        kept = own._replace(channel_scale=None) if "weight" in given else own
        missing += [name for name in kept.by_name() if name not in given]
        given = kept.by_name() | dict(given)
    if not is_dtensor(own.values):
        return format.fit(read_weight(format, given, likely_size=own.group_size), dtype, gated)
    new = weight_in(given, "weight", own)
    forms = [form_of(each._replace(channel_scale=None)) for each in (new, own)]
    if forms[0] != forms[1] or not is_dtensor(new.values):
        raise ValueError(
            f"tgemm: the checkpoint has {forms[0]}, expected shards of the layer's own {forms[1]}. Load it before "
            "sharding"
        )
    return new


def take_stack(format: Format, own: Weight, given: dict[str, Any], name: str) -> Weight:
    """Out of `given`. The checkpoint's groups, zero points and order of inputs replace the experts' own."""
    refuse_casts(given, {name: own.values})
    keys = [key_of(name, key) for key in (*STORED_NAMES, GROUP_SIZE)]
    new = weight_in({key: given.pop(key) for key in keys if key in given}, name, own)
    if new.scale is None or own.scale is None or (new.group_size is None) != (own.group_size is None):
        raise ValueError(f"tgemm: {name} comes without the scales of {format.precision!r}. {ORDER}")
    is_fixed = new.group_size is None or 1 in (new.scale.itemsize, own.scale.itemsize)
    is_as_large = new.values.shape == own.values.shape and format.inputs_of(new) == format.inputs_of(own)
    if not is_as_large or (is_fixed and described(new.scale) != described(own.scale)):
        raise ValueError(
            f"tgemm: {name} is {described(new.values)} with a scale of {described(new.scale)}, expected "
            f"{described(own.values)} and {described(own.scale)} for {format.precision!r}"
        )
    return new
