"""Load a Hugging Face model, in floats or quantised, let it answer, and report its speed and memory."""

import argparse
import resource
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

import torch_gemm
from torch_gemm.formats import PRECISIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument(
        "--precision",
        choices=["keep", *PRECISIONS],
        help="by default a quantised checkpoint's own, and fp8 for one in floats",
    )
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()

    is_quantized = hasattr(AutoConfig.from_pretrained(args.model), "quantization_config")
    precision = args.precision or ("keep" if is_quantized else "fp8")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model = torch_gemm.from_pretrained(args.model, None if precision == "keep" else precision, dtype=torch.bfloat16)
    model.to(device)

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    prompt_tokens = inputs["input_ids"].size(1)
    torch_gemm.warmup(model, max_tokens=prompt_tokens)
    start = time.perf_counter()
    answer = model.generate(**inputs.to(device), max_new_tokens=args.max_new_tokens, do_sample=False)[0, prompt_tokens:]
    print(tokenizer.decode(answer, skip_special_tokens=True))
    rate = len(answer) / (time.perf_counter() - start)

    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else on_host
    print(f"{rate:.1f} tokens a second, the prompt's time included, and at most {peak / 1e9:.2f} GB on the {device}")


if __name__ == "__main__":
    main()
