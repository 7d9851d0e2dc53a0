"""transformers' `generate`, in the type that the weights are stored in."""

from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401  (they load on first use)

from bench.serving import prompts


def build(
    threads: int, target: str | None, model: str, count: int, length: int, new: int
) -> Callable[[], list[list[int]]]:
    torch.set_num_threads(threads)
    loaded, ids = AutoModelForCausalLM.from_pretrained(model, dtype="auto"), torch.tensor(prompts(count, length))
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

    @torch.inference_mode()
    def generate() -> list[list[int]]:
        return loaded.generate(ids, max_new_tokens=new, **options)[:, length:].tolist()

    return generate
