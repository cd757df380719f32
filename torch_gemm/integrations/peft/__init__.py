"""PEFT. Its `modules_to_save` are copies to be trained, which an adapter's file holds as the original's floats."""

from typing import Any
from weakref import WeakSet

from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook

from torch_gemm.nn.halves import separate_halves
from torch_gemm.nn.weight import QuantizedWeight


def keep_copies_in_floats(peft_utils: Any) -> None:
    holders: WeakSet[Module] = WeakSet()

    def on_registration(parent: Module, name: str, child: Module | None) -> None:
        if child is not None and isinstance(parent, peft_utils.ModulesToSaveWrapper) and name == "modules_to_save":
            holders.add(child)
        elif child is not None and type(parent).__name__ == "ModuleDict" and parent in holders:
            _to_floats(child)

    register_module_module_registration_hook(on_registration)


def _to_floats(copy: Module) -> None:
    for module in list(copy.modules()):
        separate_halves(module)
    for module in copy.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, QuantizedWeight):
                module._parameters[name] = Parameter(weight.dequantized(), requires_grad=False)
