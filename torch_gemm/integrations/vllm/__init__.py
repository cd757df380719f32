"""`vllm serve MODEL --quantization tgemm`. vLLM calls `register` in each of its processes, through an entry point."""

from typing import Any

from torch_gemm.integrations.vllm.names import NAMES


def register() -> None:
    """It adds names, and imports nothing more until one is used."""
    from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

    class Named(QuantizationConfig):
        """vLLM asks the class, and gets an instance of another."""

        name: str

        def __new__(cls) -> Any:
            return _configs().FloatsConfig(cls.name)

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return _configs().quantized_config(cls.name, config)

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(cls, config: dict[str, Any], asked: str | None, hf_config: Any = None) -> Any:
            if asked != cls.name:
                return None
            _configs().note_own_method(config, hf_config)
            return asked

    for name in NAMES:
        register_quantization_config(name)(type("Tgemm", (Named,), {"name": name}))


def _configs() -> Any:
    try:
        from torch_gemm.integrations.vllm import configs
    except ImportError as error:
        from vllm import __version__

        raise ValueError(
            f"tgemm: vLLM {__version__} lacks what the plug-in needs, expected 0.26 or later: {error}"
        ) from None
    return configs
