"""The checkpoints that `checkpoints.py` writes, and the precision that the plug-in gives each."""

import os
from pathlib import Path

import pytest

from tests.support import ROOT

CHECKPOINTS = Path(os.environ.get("TGEMM_TEST_CHECKPOINTS", ROOT / "build/checkpoints"))
needs_checkpoints = pytest.mark.skipif(not CHECKPOINTS.is_dir(), reason="needs the checkpoints of `make vllm-test`")

EVERYWHERE = {
    **dict.fromkeys(("gptq", "awq", "w4a16", "w4a16_asymmetric"), "int4_weight"),
    **dict.fromkeys(("gptq_8_bits", "w8a16"), "int8_weight"),
    **dict.fromkeys(("fp8", "fp8_by_tensor"), "fp8"),
    **dict.fromkeys(("fp8_block", "fp8_deepseek"), "fp8_block"),
    **{"floats": None, "w8a8": "int8", "mxfp4": "mxfp4_weight", "nvfp4": "nvfp4_weight"},
}
CASES = {f"{model}-{format}": precision for model in ("llama", "qwen3_moe") for format, precision in EVERYWHERE.items()}
CASES |= {f"{model}-fp8_modelopt": "fp8" for model in ("llama", "mixtral")}
CASES |= {f"{model}-nvfp4_modelopt": "nvfp4_weight" for model in ("llama", "mixtral")}
CASES |= dict.fromkeys(("llama-gptq_act_order", "llama-gptq_auto_round", "llama-w4a16_by_channel"), "int4_weight")
CASES |= dict.fromkeys(("qwen2-floats", "qwen2_moe-floats", "gpt_oss-floats"))
CASES |= {"llama-fp8_weight": "fp8_weight", "gpt_oss-mxfp4_blocks": "mxfp4_weight"}
