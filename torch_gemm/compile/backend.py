"""`torch.compile(model, backend="tgemm")`."""

from typing import Any

NAME = "tgemm"


def backend(graph: Any, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None) -> Any:
    """Inductor, with matrix products and their pointwise tails on tgemm. It takes Inductor's `mode` and `options`."""
    from torch._inductor import compile, config, custom_graph_pass, list_mode_options

    from torch_gemm.compile.graph_pass import HOOK, GemmPass, as_list

    # Inductor would pad an odd weight on each call, which our kernels have no need of.
    settings = {"shape_padding": False, **(list_mode_options(mode) if mode else {})}
    settings |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    passes = as_list(settings.get(HOOK, getattr(config, HOOK)))
    if not any(isinstance(each, GemmPass) for each in passes):
        takes_lists = hasattr(custom_graph_pass, "get_custom_graph_passes")
        settings[HOOK] = [*passes, GemmPass()] if takes_lists else GemmPass(passes)
    return compile(graph, inputs, settings)


def register_backend(dynamo: Any) -> None:
    """For a checkout that is not installed. Otherwise an entry point does it, and may be what imports us now."""
    if NAME not in dynamo.backends.registry._BACKENDS:
        dynamo.register_backend(backend, name=NAME)
