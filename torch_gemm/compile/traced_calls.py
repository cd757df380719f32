"""What the ops do while PyTorch traces them, under any back end."""

import sys
import weakref
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

_ops = torch.ops.tgemm

_WITH_BOTH = ("gemm", "_gemm_results", "gemm_quant", "grouped_gemm", "_grouped_gemm_quant", "reduce")
_WITH_NUMBERS = (*_WITH_BOTH, "gemm_out", "_experts")
_WITH_A_DTYPE = (*_WITH_BOTH, "quantize")

# For each graph that is being traced: the results of `quantize`, by its input and its other arguments.
_quantized: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def register_tracing_rules() -> None:
    for name in _WITH_NUMBERS:
        torch.library.register_torch_dispatch(f"tgemm::{name}", FakeTensorMode, _specialize_floats)
    for name in _WITH_A_DTYPE:
        rule = _quantize_once if name == "quantize" else _keep_types
        torch.library.register_torch_dispatch(f"tgemm::{name}", FunctionalTensorMode, rule)


def as_compiled(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The call for a compiled graph, whose code reads the types that were traced, whatever autocast then says.

    Before PyTorch 2.13, AOTInductor hands a custom op another dtype than the one given (pytorch/pytorch#173562). There
    the call goes to the op's private twin, which takes the dtype's name.
    """
    if op in (_ops.gemm.default, _ops._gemm_results.default, _ops.gemm_quant.default):
        kwargs = kwargs | {"autocast": False}
    inductor = sys.modules.get("torch._inductor.virtualized")
    if torch.__version__ >= "2.13" or not inductor or inductor.V.aot_compilation is not True:
        return op, args, kwargs
    twin = getattr(_ops, f"_{op.overloadpacket.__name__.removeprefix('_')}_by_name").default
    return twin, tuple(map(_named, args)), {name: _named(value) for name, value in kwargs.items()}


def _named(value: Any) -> Any:
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


def _keep_types(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op, args, kwargs = as_compiled(op, args, kwargs)
    return mode.__torch_dispatch__(op, types, args, kwargs)


def _quantize_once(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Layers such as q, k and v quantise one input, and Inductor removes no common subexpressions in inference."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # it imports sympy

    tracing, (x, *rest) = get_proxy_mode(), args
    if tracing is None or not isinstance(x, FunctionalTensor):
        return _keep_types(mode, op, types, args, kwargs)
    # The value inside a functional tensor never changes: a write replaces it. Keeping it keeps its id unique.
    value, known = x.from_functional(), _quantized.setdefault(tracing.tracer, {})
    if (key := (id(value), *rest, *kwargs.items())) not in known:
        results = _keep_types(mode, op, types, args, kwargs)
        known[key] = value, [each.from_functional() for each in results]
        return results
    # Inductor drops each copy that nobody could tell from its original.
    with mode:
        return tuple(FunctionalTensor.to_functional(each).clone() for each in known[key][1])


def _specialize_floats(mode: Any, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inductor builds a float argument into its code, but leaves a symbolic one's value out of its cache keys.

    So Dynamo is told to make constants of them. PyTorch has turned a list of floats into plain ones by now, and has
    left a guard on each symbol that they came from.
    """
    symbols = {s for x in kwargs.values() if isinstance(x, torch.SymFloat) for s in x.node._expr.free_symbols}
    if mode.shape_env and any(isinstance(x, list) and x and isinstance(x[0], float) for x in (*args, *kwargs.values())):
        symbols.update(mode.shape_env.replacements, *(guard.expr.free_symbols for guard in mode.shape_env.guards))
    if floats := [symbol.name for symbol in symbols if not symbol.is_integer]:
        from torch._dynamo.symbolic_convert import TensorifyState

        for name in floats:
            TensorifyState.specialize(name)
    return mode.__torch_dispatch__(op, types, args, kwargs)
