"""A converted model's `save_pretrained`.

The library's own method writes the folder, with the tensors that our quantizer hands it. But that overwrites the
files one by one, so a converted model has an attribute in its place, which lets it write beside them first.
"""

import inspect
import os
import pkgutil
import re
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_gemm.convert.conversion import Conversion, Filter
from torch_gemm.integrations.folder import Folder, Unused
from torch_gemm.nn.halves import BASE
from torch_gemm.nn.module import Quantizable

_BASES = {("transformers", "PreTrainedModel"), ("diffusers", "ModelMixin")}
_CONFIG = "config.json"


class Savers:
    """The part of `convert` that sees to saving."""

    def __init__(self, conversion: Conversion) -> None:
        self.model = conversion.model

    def choose(self, module: Module, precision: str | None, filter: Filter | None) -> bool:
        return False

    def converted(self, layer: Module, precision: str | None, options: dict[str, Any]) -> None:
        return None

    def finish(self) -> None:
        for module in self.model.modules():
            if _library_of(module) and "save_pretrained" not in vars(module):
                attach_saver(module, Unused())


def attach_saver(model: Module, unused: Unused) -> None:
    vars(model)["save_pretrained"] = Saver(model, unused, _attributes_of(model))


class Saver:
    """A strong reference to the model would keep its memory once it is deleted.

    But `convert(...).save_pretrained(...)` drops the model before the call, so this shares the model's attributes.
    """

    def __init__(self, model: Module, unused: Unused, attributes: dict[str, Any]) -> None:
        self.kind, self.reference, self.unused, self.attributes = type(model), weakref.ref(model), unused, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (model := self.model(), self.unused, _attributes_of(model))

    @property
    def __signature__(self) -> inspect.Signature:
        model = self.model()
        return inspect.signature(type(model).save_pretrained.__get__(model))

    def model(self) -> Any:
        if (model := self.reference()) is None:
            vars(model := Module.__new__(self.kind)).update(self.attributes)
        return model

    def __call__(self, save_directory: Any, *arguments: Any, dequantize: bool = False, **options: Any) -> Any:
        """With `dequantize`, the folder has the weights' values in floats, and any reader opens it."""
        model = self.model()
        save, library = type(model).save_pretrained.__get__(model), _library_of(model)
        # With an adapter loaded, transformers saves that alone.
        saves_adapter = getattr(model, "_hf_peft_config_loaded", False) and library == "transformers"
        if self.reference() is None and any(BASE in module._modules for module in model.modules()):
            raise RuntimeError("tgemm: a model with an adapter is gone before it is saved. Keep it in a variable")
        if saves_adapter or not any(isinstance(module, Quantizable) for module in model.modules()):
            return save(save_directory, *arguments, **options)
        if (given := options.pop("state_dict", None)) is not None and not _same(given, model.state_dict()):
            raise ValueError(
                "tgemm: state_dict differs from the converted model's. Load it into the model, and save that"
            )
        saving = pkgutil.resolve_name(f"torch_gemm.integrations.{library}.saving")
        folder, target = Folder(model, self.unused, saving.reader_of(model), dequantize), Path(save_directory)
        target.mkdir(parents=True, exist_ok=True)
        # `push_to_hub` takes a repository's name from the folder's.
        staged = Path(tempfile.mkdtemp(prefix=".saving-", dir=target), target.resolve().name)
        try:
            with saving.set_up_to_save(model, folder) as more_options:
                result = save(str(staged), *arguments, **options | more_options)
        except BaseException:
            shutil.rmtree(staged.parent)
            raise
        _move(staged, target)
        shutil.rmtree(staged.parent)
        return result


def _attributes_of(model: Module) -> dict[str, Any]:
    state: dict[str, Any] = model.__getstate__()
    return {name: value for name, value in state.items() if name != "save_pretrained"}


def _move(staged: Path, target: Path) -> None:
    """The config goes first and comes back last, so the folder is whole whenever it can be opened."""
    from torch_gemm.integrations.checkpoint import SIDE_FILES  # it imports safetensors

    if not (staged / _CONFIG).exists():  # another rank writes
        return
    new = sorted(staged.iterdir(), key=lambda file: file.name == _CONFIG)
    replaced = {_weights_in(file.name) for file in new} - {None}
    (target / _CONFIG).unlink(missing_ok=True)
    for old in [file for file in target.iterdir() if file.name in SIDE_FILES or _weights_in(file.name) in replaced]:
        old.unlink()
    for file in new:
        os.replace(file, target / file.name)


def _weights_in(name: str) -> frozenset[str] | None:
    """The same for all shards of one variant of the weights and for their index, and None for other files."""
    words = set(re.sub(r"-\d{5}-of-\d{5}", "", name).split("."))
    return frozenset(words - {"index", "json", "safetensors", "bin"}) if words & {"safetensors", "bin"} else None


def _library_of(module: Module) -> str | None:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(module).__mro__}
    return next((library for library, _ in bases & _BASES), None)


def _same(given: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    pairs = ((given[name].reshape(-1).view(torch.uint8), x.reshape(-1).view(torch.uint8)) for name, x in own.items())
    return given.keys() == own.keys() and all(theirs.to(ours.device).equal(ours) for theirs, ours in pairs)
