"""Compiling ahead of time every kernel that a converted model can need."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from torch_gemm.convert.fusion import fused_methods
from torch_gemm.nn import Experts, mlp
from torch_gemm.nn.halves import Half
from torch_gemm.nn.linear import LinearLayer, apply_layer
from torch_gemm.ops.calls import arguments_by_name, gemm
from torch_gemm.ops.dtensors import is_dtensor
from torch_gemm.tuning.plans import Plan, explain

_ops = torch.ops.tgemm

# The arguments that have a row for each token, if they are matrices.
_BY_TOKEN = ("x", "a", "scale_a", "partials")
_MOST_TOP_K, _FEW_PAIRS = 16, 2048


def warmup(model: torch.nn.Module, max_tokens: int) -> None:
    """Compile and load, in parallel, the kernels for calls of 1 to `max_tokens` tokens, batch and sequence together.

    Call it last: with the model on its GPU, in its dtype, calibrated and sharded, and under autocast if requests are.
    Layers on the CPU need no kernels.
    """
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"tgemm: max_tokens is {max_tokens!r}, expected a whole number from 1")
    layers = [layer for layer in model.modules() if isinstance(layer, LinearLayer)]
    mixtures = [layer for layer in model.modules() if isinstance(layer, Experts)]
    if not layers and not mixtures:
        raise ValueError(
            "tgemm: the model has no torch_gemm.nn.Linear or Experts, expected one that went through convert()"
        )
    calls = calls_of([call for call in layer_calls(model) if call.module.weight.is_cuda], max_tokens)
    distinct = {_form_of(layer): layer for layer in mixtures if layer.down_proj.is_cuda}.values()
    if not calls and not distinct:
        return
    jobs = [(call, tokens) for call in tqdm(calls, desc="Planning") for tokens in call.token_counts()]
    # The ops release the GIL, and only threads that want the same kernel wait for each other.
    with ThreadPoolExecutor() as pool:
        list(tqdm(pool.map(lambda job: job[0].run(job[1]), jobs), desc="Compiling", total=len(jobs)))
    for layer in distinct:
        _warm_up_experts(layer, max_tokens)
    # The threads' stream need not be the caller's, which will reuse their buffers.
    for device in {call.device for call in calls}:
        torch.cuda.synchronize(device)


def _form_of(layer: Experts) -> tuple[Any, ...]:
    tensors = layer.state_dict().values()
    return repr(layer), *((x.shape, x.stride(), x.dtype, x.device) for x in tensors)


def _warm_up_experts(layer: Experts, max_tokens: int) -> None:
    """A plan depends on the number of pairs alone, and serves at least a third more. One token is not ordered."""
    device, hidden = layer.down_proj.device, layer.stored("down_proj")[1].values.size(1)
    top_k = layer.top_k or _MOST_TOP_K
    pairs = [1]
    while pairs[-1] < max_tokens * top_k:
        pairs.append(min(pairs[-1] + pairs[-1] // 4 + 1, max_tokens * top_k))
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None

    def run(shape: tuple[int, int]) -> None:
        with torch.inference_mode(), torch.autocast("cuda", dtype, enabled=dtype is not None):
            ids = torch.full(shape, -1, device=device)  # no expert has any work
            layer.forward(torch.zeros(shape[0], hidden, dtype=layer.input_dtype, device=device), ids, ids.float())

    # The long inputs go one by one, so that only one has its workspace at a time.
    short = [(1, count) for count in range(1, top_k + 1)] + [(count, 1) for count in pairs if count <= _FEW_PAIRS]
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, short))
    for count in tqdm([count for count in pairs if count > _FEW_PAIRS], desc="Compiling experts"):
        run((-(-count // top_k), top_k))
    torch.cuda.synchronize(device)


class Operand(NamedTuple):
    """What a kernel's choice can depend on."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Call:
    """A call of an op by a layer, on the layer's own tensors. Its runs share buffers, whose values do not matter."""

    def __init__(self, op: Any, arguments: dict[str, Any], result: Any, max_tokens: int) -> None:
        self.op, self.arguments, self.max_tokens = op, arguments, max_tokens
        self.device: torch.device = next(iter(arguments.values())).device
        by_token = {name: arguments[name] for name in _BY_TOKEN if arguments.get(name) is not None}
        if op is _ops.gemm.default:
            by_token["out"] = result
        self.buffers = {
            name: torch.empty(*like.shape[:-2], max_tokens, like.size(-1), dtype=like.dtype, device=self.device)
            for name, like in by_token.items()
            if like.dim() >= 2
        }

    def token_counts(self, arch: str | None = None) -> Iterator[int]:
        """The fewest tokens for each plan. A single row has no pitch, so it may take other kernels than two."""
        yield from range(1, min(self.max_tokens, 2) + 1)
        if "a" not in self.arguments:
            return
        plans = set()
        for tokens in range(2, self.max_tokens + 1):
            plan = str(self.plan(tokens, arch))
            if plan not in plans and tokens > 2:
                yield tokens
            plans.add(plan)

    def plan(self, tokens: int, arch: str | None = None) -> Plan:
        arguments = {name: value for name, value in self._arguments_for(tokens).items() if name != "out"}
        if self.op is _ops.gemm_quant.default:
            arguments["block_quantized"] = True
        return explain(arch=arch, **arguments)

    def run(self, tokens: int) -> None:
        with torch.inference_mode():
            (gemm if "out" in self.buffers else self.op)(**self._arguments_for(tokens))

    def _arguments_for(self, tokens: int) -> dict[str, Any]:
        return self.arguments | {name: buffer.narrow(-2, 0, tokens) for name, buffer in self.buffers.items()}


def layer_calls(model: torch.nn.Module) -> list[mlp.Call]:
    """How the model calls its layers now. Those of an MLP that has a hook or an adapter run one by one."""
    methods = {method: method.calls() for method in fused_methods(model)}
    calls = [call for each in methods.values() for call in each or () if isinstance(call.module, LinearLayer)]
    # A fed layer is called with the one that feeds it, and halves run only in their MLP's own code.
    covered = {layer for call in calls if call.activation for layer in (call.module, call.second)}
    owners: list[Any] = [method.owner() for method, each in methods.items() if each]
    covered |= {half for owner in owners for half in owner.children() if type(half) is Half}
    rest = [layer for layer in model.modules() if isinstance(layer, (LinearLayer, Half)) and layer not in covered]
    alone = [
        layer.as_layer() if isinstance(layer, Half) else layer
        for layer in rest
        if not (isinstance(layer, Half) and layer.joined.sharded)
    ]
    return [call for call in calls if call.activation] + [
        mlp.Call(layer, layer.activation, layer.fed) for layer in alone
    ]


def calls_of(layers: Sequence[mlp.Call], max_tokens: int) -> list[Call]:
    """The distinct calls of our ops that these make."""
    recorder = _Recorder(max_tokens)
    for layer, activation, second in layers:
        dtypes = {layer.input_dtype}
        if torch.is_autocast_enabled("cuda"):
            dtypes |= {torch.get_autocast_dtype("cuda"), torch.float32}
        for dtype in dtypes:
            x = torch.zeros(2, layer.in_features, dtype=dtype, device=layer.weight.device)
            with torch.no_grad(), recorder:
                result = apply_layer(layer, _placed_for(layer, x) if layer.sharded else x, activation, second)
                if second is not None:
                    second.forward(result)
    return list(recorder.calls.values())


def _placed_for(layer: LinearLayer, x: Tensor) -> Tensor:
    """As the layer's style places it: split if the weight's inputs are."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    weight: Any = layer.stored()[1].values
    inputs = weight.dim() - 1
    placements = [Shard(1) if of_weight.is_shard(inputs) else Replicate() for of_weight in weight.placements]
    return distribute_tensor(x, weight.device_mesh, placements, src_data_rank=None)


class _Recorder(TorchDispatchMode):
    """Notes the calls of our ops, and answers them with zeros so that nothing compiles yet."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.max_tokens = max_tokens
        self.calls: dict[tuple[Any, ...], Call] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_dtensor, types)):
            return NotImplemented  # a DTensor comes back here as its local shard
        if op.namespace != "tgemm" or args[0].is_meta:
            return op(*args, **kwargs)
        arguments = arguments_by_name(op, args, kwargs)
        described = tree_map_only(Tensor, lambda x: Operand(x.shape, x.stride(), x.dtype, x.device), arguments)
        results = op(**tree_map_only(Tensor, lambda x: x.to("meta"), arguments))
        if (key := (op, *described.items())) not in self.calls:
            self.calls[key] = Call(op, arguments, results, self.max_tokens)
        return tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=args[0].device), results)
