"""What `convert` does with transformers' own modules: its experts, Llama-4's mixture and GPT-2's `Conv1D`."""

import pkgutil
from typing import Any

from torch.nn import Module

from torch_gemm.convert import hooks, report
from torch_gemm.convert.conversion import Conversion, Filter
from torch_gemm.convert.report import Reason
from torch_gemm.formats import format_named
from torch_gemm.formats.base import is_wide_float
from torch_gemm.integrations.transformers import experts
from torch_gemm.nn import Experts
from torch_gemm.nn.halves import BASE
from torch_gemm.nn.linear import is_conv1d

# These subclass transformers' classes, so they are imported only for a model that has those.
_CONV1D = "torch_gemm.integrations.transformers.conv1d:Conv1D"
_LLAMA4_MOE = "torch_gemm.integrations.transformers.llama4:RoutedLlama4Moe"

_OTHER_EXPERTS = Reason(
    "left alone, because these experts lack transformers' usual interface", "build torch_gemm.nn.Experts from them"
)
_ADAPTED = Reason("not quantised, because an adapter changes the experts' weights", "merge it first")


class TransformersModules:
    def __init__(self, conversion: Conversion) -> None:
        self.conversion = conversion
        self.precisions: dict[Module, str | None] = {}

    def choose(self, module: Module, precision: str | None, filter: Filter | None) -> bool:
        paths, log = self.conversion.paths[module], self.conversion.report
        if paths == [""] or not experts.holds_experts(module):
            if not _looks_like_experts(module):
                return False
            log.left[_OTHER_EXPERTS] += paths
        elif filter and not all(filter(path, module) for path in paths):
            log.left[report.FILTERED] += paths
        elif reason := self._obstacle(module):
            log.left[reason] += paths
        elif reason := self._reason_for_floats(module, precision) if precision else None:
            log.left[reason] += paths
            self.precisions[module] = None
        else:
            for weight, _ in experts.float_projections(module):
                format_named(precision).check_floats(weight.values)
            log.taken += experts.weights_of_experts(module)
            self.precisions[module] = precision
        return True

    def converted(self, layer: Module, precision: str | None, options: dict[str, Any]) -> Module | None:
        """A quantised `Conv1D` becomes a `Linear`, unless code that we do not know may read its weight as [K, N]."""
        is_known = all(type(x).__module__.startswith(("transformers.", "torch.nn.")) for x in self._parents_of(layer))
        if not is_conv1d(layer) or (precision and is_known):
            return None
        conv1d: Module = pkgutil.resolve_name(_CONV1D)(layer, precision, **options)
        return conv1d

    def finish(self) -> None:
        for module, precision in self.precisions.items():
            experts.take_experts(module, precision, self.conversion.group_size, self.conversion.batch_invariant)
        for module in self.conversion.model.modules():
            if type(module).__name__ == "Llama4TextMoe" and isinstance(module.experts, Experts):
                experts.change_class(module, pkgutil.resolve_name(_LLAMA4_MOE))

    def _reason_for_floats(self, module: Module, precision: str) -> Reason | None:
        for weight, _ in experts.float_projections(module):
            if obstacle := format_named(precision).obstacle(weight.values.size(2)):
                return Reason(f"not quantised, because {obstacle}")
        weights = [getattr(module, name) for name in experts.projections_of(module)]
        if any(other is not module for weight in weights for other in self.conversion.holders[id(weight)]):
            return report.TIED
        return _ADAPTED if self.conversion.paths[module][0].endswith(BASE) else None

    def _obstacle(self, module: Module) -> Reason | None:
        weights = [module._parameters.get(name) for name in experts.projections_of(module)]
        if not all(weight is not None and weight.dim() == 3 and is_wide_float(weight) for weight in weights):
            return report.FOREIGN
        is_llama4 = experts.is_llama4(type(module))
        is_unusual = getattr(module, "has_post_expert_norm", False) or experts.has_own_forward(module)
        if is_unusual or (is_llama4 and {type(x).__name__ for x in self._parents_of(module)} != {"Llama4TextMoe"}):
            return _OTHER_EXPERTS
        # transformers' own wrappers spread the experts over several GPUs.
        is_spread = getattr(module.forward, "__module__", "").startswith("transformers.") and not is_llama4
        if hooks.has_foreign_forward(module) and not is_spread:
            return report.HOOKED
        return report.OFFLOADED if self.conversion.is_offloaded(module) else None

    def _parents_of(self, module: Module) -> list[Module]:
        paths = self.conversion.paths[module]
        return [self.conversion.model.get_submodule(path.rpartition(".")[0]) for path in paths]


def _looks_like_experts(module: Module) -> bool:
    tensors = (*module._parameters.values(), *module._buffers.values())
    is_stacked = any(tensor is not None and tensor.dim() == 3 for tensor in tensors)
    return is_stacked and "expert" in type(module).__name__.lower() and not isinstance(module, Experts)
