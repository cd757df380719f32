"""What the layers of one vLLM engine share: its settings, its log, and the kernels that it must have ready."""

import re
import time
from collections.abc import Hashable, Iterable
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform

from torch_gemm.integrations.vllm.fusion import SwigluPass
from torch_gemm.integrations.vllm.names import NAME
from torch_gemm.tuning.rehearsal import Run, calls_of, prepare, token_counts

logger = init_logger("vllm.tgemm")


class Engine:
    def __init__(self, config: Any) -> None:
        if not current_platform.is_cuda():
            raise ValueError(f"tgemm: vLLM's platform is {current_platform.device_name!r}, expected CUDA")
        if not isinstance(config.additional_config, dict):
            raise ValueError(f"tgemm: additional_config is {config.additional_config!r}, expected a dictionary")
        self.capability: int = current_platform.get_device_capability().to_int()
        self.max_tokens: int = config.scheduler_config.max_num_batched_tokens
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.ties_embeddings = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
        self._ready: set[Hashable] = set()

        passes = config.compilation_config.inductor_compile_config
        earlier = passes.get(current_platform.pass_key)
        self.swiglu = earlier if isinstance(earlier, SwigluPass) else SwigluPass(earlier)
        passes[current_platform.pass_key] = self.swiglu
        # The key of vLLM's compile cache has this, and nothing else of a plug-in's.
        config.additional_config[NAME] = self.swiglu.uuid()

    @staticmethod
    def current() -> "Engine":
        """That of the model that is being built."""
        global _latest
        config = get_current_vllm_config()
        if _latest is None or _latest[0] is not config:
            _latest = config, Engine(config)
        return _latest[1]

    def warm_up(self, form: Hashable, runs: Iterable[Run]) -> None:
        """Compiles and loads the kernels of a layer, unless one of its form came before."""
        if form not in self._ready:
            self._ready.add(form)
            start = time.monotonic()
            count = prepare(calls_of(runs), token_counts(self.max_tokens, beyond=True), shows_progress=False)
            logger.debug("tgemm: %d more kernels are ready after %.1f s", count, time.monotonic() - start)


_latest: tuple[Any, Engine] | None = None


def report_left(prefix: str, reason: object) -> None:
    """One line for all the layers whose names differ only in their numbers."""
    logger.info_once("tgemm: %s stays on vLLM's kernel, because %s", re.sub(r"\d+(?=\.|$)", "*", prefix), str(reason))
