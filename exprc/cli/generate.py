"""`exprc generate`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from exprc import CpuEngine, GpuEngine
from exprc.nn.generation import check_prompt, greedy_tokens, room_after
from exprc.nn.pretrained.configuration import read_config
from exprc.nn.pretrained.loading import load_model
from exprc.nn.pretrained.source import locate
from exprc.nn.pretrained.tokenizer import Tokenizer


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a checkpoint's folder.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=0, metavar="N", help="Stop after this many tokens.")] = 50,
    gpu: Annotated[bool, typer.Option("--gpu", help="Run on a Vulkan device.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="That device's index, or a part of its name. Implies --gpu.")
    ] = None,
    runtime: Annotated[
        str | None, typer.Option(metavar="R", help="vulkan (the default) or kompute. Implies --gpu.")
    ] = None,
    f16: Annotated[bool, typer.Option("--f16", help="Store the weights and the KV cache as float16.")] = False,
) -> None:
    """Continue a prompt with a GPT-2 model, greedily. Only the continuation goes to stdout."""
    on_gpu = gpu or device is not None or runtime is not None
    engine, source = GpuEngine(device, runtime) if on_gpu else CpuEngine(), locate(model)
    config, tokenizer = read_config(source), Tokenizer(source)
    ids = tokenizer.encode(prompt)
    check_prompt(config, ids)  # before the weights, which may be a long download
    count = 0

    def counted_tokens() -> Iterator[int]:
        nonlocal count
        for token in greedy_tokens(
            load_model(source, config, engine, "float16" if f16 else "float32"), ids, max_new_tokens
        ):
            count += 1
            yield token

    for piece in tokenizer.continuation(ids, counted_tokens()):
        print(piece, end="", flush=True)
    print(flush=True)
    if count == room_after(config, ids) < max_new_tokens:
        print(
            f"Stopped after {count} of {max_new_tokens} tokens: the model's context of {config.context} is full.",
            file=sys.stderr,
        )
