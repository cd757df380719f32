"""All that opens what users stored with an earlier release: pickles, and state dicts whose layers have since changed.

Tuning files, plan and epilogue text, saved folders and exported programs open as they are.
"""

import contextlib
import pkgutil
import sys
from collections import Counter
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from torch_gemm.checkpoints.published import GROUP_SIZE
from torch_gemm.checkpoints.state_dicts import VERSION, below, key_of, weight_in, with_own_names
from torch_gemm.convert import fusion, loading
from torch_gemm.convert.conversion import is_router
from torch_gemm.formats import FORMATS
from torch_gemm.formats.base import STORED_NAMES, Weight
from torch_gemm.integrations.transformers.experts import ConvertedExperts
from torch_gemm.nn import Experts, Linear
from torch_gemm.nn.halves import JOINED, Half, JoinedLinear, join_halves, layers_in, separate_halves
from torch_gemm.nn.linear import LinearFromConv1D, LinearLayer
from torch_gemm.nn.module import Quantizable
from torch_gemm.ops.calls import GATED
from torch_gemm.tuning.plans import CacheInfo, CompiledKernel
from torch_gemm.tuning.tune import Tuned

# What layers kept of their MLP and of their past.
_DROPPED = ("activates", "feeds", "was_conv1d", "was_left", "released_precision", "was_transposed", "group_size")
_ACTIVATIONS = {"relu": torch.nn.ReLU, "gelu": torch.nn.GELU, "silu": torch.nn.SiLU}


def register_upgrades() -> None:
    """A pickle names a class or a function by the module that defined it."""
    program = dict.fromkeys(("Activate", "OwnCode", "Program", "Result", "Skipped", "Step"), _Record)
    modules: dict[str, dict[str, Any]] = {
        "_checkpoints": {"rehearse_loading": loading.rehearse_loading},
        "_fused": {"_new_fused": _new_fused},
        "_plans": {"CacheInfo": CacheInfo, "CompiledKernel": CompiledKernel},
        "_tune": {"Tuned": Tuned},
        "convert.experts": {"_Gate": _Record},
        "convert.fused": {"_new_fused": _new_fused},
        "convert.program": program,
        "convert.llama4": {"__getattr__": _from_llama4},
        "nn.adapters": {"_on_floats": _own_method},
        "nn.loading": {"rehearse_loading": loading.rehearse_loading},
    }
    for name, members in modules.items():
        module = sys.modules[f"torch_gemm.{name}"] = ModuleType(f"torch_gemm.{name}")
        vars(module).update(members)
    Quantizable.upgrades.append(_upgrade_layer)
    loading.upgrades += [_split_joined_layers, _keep_quantised_routers]


# Pickles


class _Record:
    """The state of an object that nothing needs any more."""


def _from_llama4(name: str) -> Any:
    if name != "RoutedLlama4Moe":
        raise AttributeError(name)
    return pkgutil.resolve_name(f"torch_gemm.integrations.transformers.llama4:{name}")


def _own_method(adapter: Module, name: str, /, *arguments: Any, **options: Any) -> Any:
    """0.2.0 put a wrapper in place of some of an adapter's methods."""
    return getattr(type(adapter), name)(adapter, *arguments, **options)


def _upgrade_layer(layer: Any) -> None:
    """Until 0.2.0 a layer had a precision, and its scales were buffers."""
    state = vars(layer)
    if "precision" not in state:
        return
    format, dtype, is_first_release = FORMATS[state.pop("precision")], state.pop("_dtype"), "group_size" not in state
    was = SimpleNamespace(**{name: state.pop(name, None) for name in (*_DROPPED, "transposed")})
    if isinstance(layer, Experts):
        sizes = state.pop("group_sizes")
        _upgrade_experts(layer, was)
    else:
        sizes = {"weight": was.group_size}
        _upgrade_linear(layer, was, is_first_release)
    layer._parameters.pop("compute_type", None)
    layer._buffers.pop(VERSION, None)
    for name in layer.weight_names:
        tensors: Any = {
            key: layer._buffers.pop(key, None) for key in (key_of(name, x) for x in (*STORED_NAMES[1:], GROUP_SIZE))
        }
        values = layer._parameters[name]
        if format.precision:
            stored = weight_in(tensors | {name: values.detach(), key_of(name, GROUP_SIZE): None}, name, Weight(values))
            layer.store(name, layer.as_weight(format, stored._replace(group_size=sizes[name]), dtype))
        elif was.transposed and not layer.transposed:
            layer.store(name, values.t())


def _upgrade_linear(layer: Any, was: Any, is_first_release: bool) -> None:
    layer.gated = vars(layer).pop("_halving", None) == "chunks" or layer.activation in GATED.values()
    if was.activates is False:
        layer.activation = None
    if was.feeds is False:
        layer._fed = ()
    if was.transposed or was.was_conv1d:
        layer.__class__ = LinearFromConv1D
    if is_first_release and layer.activation:
        vars(layer)["_plain_class"], layer.__class__ = type(layer), ActivatingLayer


@Linear.register
class ActivatingLayer(LinearLayer):
    """0.1.0 moved a model's activation into its layer, and left no trace of where it was.

    An adapter would add to the activated result, so this is no `torch.nn.Linear`, and PEFT refuses it.
    """

    _plain_class: type[Linear]

    def as_saved(self, name: str) -> dict[str, Tensor]:
        is_turned = self._plain_class is LinearFromConv1D and not self.precision
        return {name: self.weight.detach().t()} if is_turned else super().as_saved(name)

    def from_saved_floats(self, weight: Tensor) -> Tensor:
        return weight.t() if self._plain_class is LinearFromConv1D else weight

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}; tgemm: for adapters, load the state dict into a newly converted model"


def _upgrade_experts(layer: Any, was: Any) -> None:
    state = vars(layer)
    state.update(is_pointwise=not state.pop("runs_apart", False), transposed=bool(was.was_transposed))
    state["weight_names"] = state.pop("projections", Experts.weight_names)
    if isinstance(gate := state["activation"], _Record):
        del state["activation"]
        state["original"], layer.__class__ = type(vars(gate)["module"]), ConvertedExperts


def _new_fused(original: type) -> Module:
    module = Module.__new__(_Fused)
    vars(module)["_original"] = original
    return module


class _Fused(Module):
    """A module with a fused MLP had a class made for it. It gets its own back, and is fused as `convert` would now."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = vars(self).pop("_original")
        steps, names = state.pop("_steps", None), state.pop("_gate_and_up", None)
        state.pop("_program", None)
        self.__setstate__(state)
        if steps:
            _restore_first_release(self, steps, names)
        elif names:
            next(half for half in layers_in(self).values() if isinstance(half, Half)).joined.__class__ = JoinedLinear
            self.register_load_state_dict_pre_hook(join_halves)  # type: ignore[no-untyped-call]
        for owner in reversed([self, *(child for child in self.children() if child._modules)]):
            fusion.fuse(owner, Counter())
        if names and fusion.FUSED not in vars(self) and type(self._modules[JOINED]) is JoinedLinear:
            separate_halves(self)


def _restore_first_release(owner: Any, steps: tuple[str, ...], names: tuple[str, str] | None) -> None:
    """It removed a gate and its up layer, and put an Identity in place of the activation."""
    first = owner._modules[steps[0]]
    first.__class__, first._fed = vars(first).pop("_plain_class"), ()
    plain = {gated: name for name, gated in GATED.items()}.get(first.activation, first.activation)
    for name, child in owner._modules.items():
        if type(child) is torch.nn.Identity and name not in steps:
            owner._modules[name] = torch.nn.GELU("tanh") if plain == "gelu_tanh" else _ACTIVATIONS[plain]()
    if names:
        fusion.put_halves(owner, first, *names)
    else:
        first.activation, first.out_features = None, first.weight.size(0)


# State dicts


def _split_joined_layers(model: Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Earlier releases joined the gate and the up layer of more modules."""
    for path, owner in model.named_modules(prefix=prefix.removesuffix(".")):
        at = f"{path}." if path else ""
        if not owner._modules or hasattr(owner, JOINED) or f"{at}{JOINED}.weight" not in state_dict:
            continue
        layers = layers_in(owner).items()
        pair = {
            name: x for name, x in layers if isinstance(x, torch.nn.Linear) and f"{at}{name}.weight" not in state_dict
        }
        if len(pair) != 2 or (gate := _gate_among(owner, pair)) is None:
            continue
        for key, tensor in below(state_dict, f"{at}{JOINED}.").items():
            del state_dict[f"{at}{JOINED}.{key}"]
            by_row = tensor.dim() == 2 or key == "bias"
            state_dict |= {f"{at}{name}.{key}": tensor.chunk(2)[name != gate] if by_row else tensor for name in pair}


def _gate_among(owner: Module, layers: dict[str, Any]) -> str | None:
    """No state dict says which it was, so the module runs on zeros until a result is used for more than a product."""
    results: dict[str, Tensor] = {}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            for name, result in results.items():
                if any(result is each for each in args) and function not in (Tensor.mul, torch.mul):
                    raise _Found(name)
            return function(*args, **(kwargs or {}))

    first = next(iter(layers.values()))
    x = torch.zeros(1, first.in_features, dtype=first.weight.dtype, device=first.weight.device)
    with contextlib.ExitStack() as undo, torch.no_grad():
        for name, layer in layers.items():
            undo.enter_context(layer.register_forward_hook(lambda _, __, y, name=name: results.update({name: y})))
        try:
            with Watch():
                owner.forward(x)
        except _Found as found:
            return str(found)
    return None


class _Found(Exception):
    pass


def _keep_quantised_routers(model: Module, state_dict: dict[str, Any], prefix: str) -> None:
    """0.1.0 quantised a router like any other layer."""
    for path, layer in model.named_modules():
        at = f"{prefix}{path}."
        if isinstance(layer, Linear) and not layer.precision and at + VERSION in state_dict and is_router(model, path):
            tensors = with_own_names({key: state_dict.pop(at + key) for key in below(state_dict, at) if key != "bias"})
            state_dict[f"{at}weight"] = Linear.from_quantized(**tensors, dtype=layer.input_dtype).weight
