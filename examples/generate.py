"""Convert a Hugging Face chat model in one line, and let it answer."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_gemm
from torch_gemm.formats import PRECISIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--precision", choices=["keep", *PRECISIONS], default="fp8")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    torch_gemm.convert(model.to(device), None if args.precision == "keep" else args.precision)

    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    prompt_tokens = inputs["input_ids"].size(1)
    torch_gemm.warmup(model, max_tokens=prompt_tokens)
    tokens = model.generate(**inputs.to(device), max_new_tokens=args.max_new_tokens, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt_tokens:], skip_special_tokens=True))


if __name__ == "__main__":
    main()
