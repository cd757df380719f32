"""What a module with a fused MLP becomes."""

from collections.abc import Mapping
from functools import cache, wraps
from typing import Any

from torch.nn import Module

from torch_gemm.convert.hooks import change_class
from torch_gemm.convert.program import Activate, OwnCode, Program, Result, StandIn, Step
from torch_gemm.convert.tracing import traced_method
from torch_gemm.formats import FORMATS
from torch_gemm.nn import loading, restoring
from torch_gemm.nn.adapters import BASE

JOINED = "gate_up_proj"


class FusedMlp(loading.Loading):
    """Mixed into the module's own class, so that it keeps its identity, hooks, attributes and other methods."""

    _unfused_class: type[Module]
    # A slice of a Sequential has the class, but no program.
    _program: Program | None = None
    _gate_and_up: tuple[str, str] | None = None

    def is_wholly_fused(self) -> bool:
        program = self._program
        steps = [step for step in program.steps if isinstance(step, Activate)] if program else []
        return program is not None and program.is_valid(self) and all(step.is_whole(self) for step in steps)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this one was made at run time.
        return _new_fused, (self._unfused_class,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 named children to call in turn, of which the first activates by itself."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if names := vars(self).pop("_steps", None):
            steps = tuple(Step("call_module", name, (Result(i),), {}, (i,)) for i, name in enumerate(names))
            self._program = Program(steps, Result(len(steps)), (), {}, None)

    def _as_stored(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """A published checkpoint has gate and up as two layers."""
        layer = self._modules.get(JOINED)
        if self._gate_and_up is None or layer is None:
            return dict(tensors)
        # An adapter's wrapper has a half as its `base_layer`, beside tensors of its own.
        prefixes = tuple(f"{self._path_of_base(name)}." for name in self._gate_and_up)
        halves = [loading.with_own_names(loading.below(tensors, prefix)) for prefix in prefixes]
        path = self._path_of_base(JOINED)
        base: Any = self.get_submodule(path)
        format = FORMATS[None] if restoring.returns_to_floats(base, halves[0]) else base.format
        joined = format.join(halves[0], halves[1], base.group_size) if any(halves) else {}
        rest = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefixes)}
        return rest | {f"{path}.{name}": tensor for name, tensor in joined.items()}

    def _path_of_base(self, name: str) -> str:
        return f"{name}.{BASE}" if hasattr(self._modules.get(name), BASE) else name

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        loading.adapt(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def is_final(module: Module) -> bool:
    """Whether its program does what a new trace of its code would not find."""
    if not isinstance(module, FusedMlp) or module._program is None:
        return False
    return module._gate_and_up is not None or module._program.children is None or isinstance(module._program, OwnCode)


def give_program(module: Module, program: Program, gate_and_up: tuple[str, str] | None) -> None:
    if not isinstance(module, FusedMlp):
        original: type = type(module)
        change_class(module, _fused_class(original))
    vars(module).update(_program=program, _gate_and_up=gate_and_up)


@cache
def _fused_class(original: type) -> type[FusedMlp]:
    name = traced_method(original)
    own_code = getattr(original, name)

    @wraps(own_code)
    def fused(self: FusedMlp, /, *arguments: Any, **options: Any) -> Any:
        inputs, program = (*arguments, *options.values()), self._program
        if isinstance(program, OwnCode):
            return own_code(StandIn(self, program) if program.is_valid(self) else self, *arguments, **options)
        if program is not None and len(inputs) == 1 and program.is_valid(self):
            return program.run(self, inputs[0])
        return own_code(self, *arguments, **options)

    return type(original.__name__, (FusedMlp, original), {name: fused, "_unfused_class": original})


def _new_fused(original: type) -> FusedMlp:
    return object.__new__(_fused_class(original))
