"""The command `exprc generate` continues prompts with a pretrained language model."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from exprc import CpuEngine, ExprcError, GpuEngine
from exprc.cli.prompts import one_line, read_prompts
from exprc.nn.freezing import freeze_in_place
from exprc.nn.pretrained.configuration import read_config
from exprc.nn.pretrained.decoder import DecoderConfig
from exprc.nn.pretrained.generation import GenerationConfig
from exprc.nn.pretrained.loading import load_model
from exprc.nn.pretrained.source import locate
from exprc.nn.pretrained.tokenizer import Tokenizer
from exprc.nn.pretrained.tokenizer_files import TOKENIZER_SETTINGS
from exprc.nn.quantized.layers import checked_kind
from exprc.serving import Generator, Request
from exprc.serving.cache import cache_dtype
from exprc.serving.checks import check_prompt, slots_needed
from exprc.serving.generator import MOST_DEFAULT_TOKENS
from exprc.serving.sampling import Sampling
from exprc.serving.steps import MEASURED_TOKENS
from exprc.system import SYSTEM

MAX_BATCH = 8
# Each further request gets this many spare tokens: a block that it leaves part empty, and one that is kept back.
SLACK = 32


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a checkpoint's folder.")],
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="The text to continue.")] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A prompt a line, in place of PROMPT. Prints a JSON string a line."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="E", help="The encoding of FILE, such as cp1250. By default it is detected.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer the prompt as a user's message, in the model's chat template.")
    ] = False,
    max_new_tokens: Annotated[int, typer.Option(min=0, metavar="N", help="Stop after this many tokens.")] = 50,
    temperature: Annotated[float, typer.Option(metavar="T", help="Above 0, sample and do not take the likeliest.")] = 0,
    top_k: Annotated[int, typer.Option(metavar="K", help="Sample among the K likeliest; 0 for all.")] = 0,
    top_p: Annotated[float, typer.Option(metavar="P", help="Sample among the likeliest that add up to P.")] = 1,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Sample the same each time.")] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="R", help="Above 1, avoid tokens that came before. By default the model's.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=JSON",
            help="Replace a setting of generation_config.json or tokenizer_config.json. May be repeated.",
        ),
    ] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Run on a Vulkan device.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="That device's index, or a part of its name. Implies --gpu.")
    ] = None,
    runtime: Annotated[
        str | None, typer.Option(metavar="R", help="vulkan (the default) or kompute. Implies --gpu.")
    ] = None,
    f16: Annotated[bool, typer.Option("--f16", help="Store the weights and the KV cache as float16.")] = False,
    quantize: Annotated[
        str | None, typer.Option(metavar="Q", help="int8 or int4: round the matrices to such integers as they load.")
    ] = None,
    kv_dtype: Annotated[
        str | None, typer.Option(metavar="T", help="float32, float16 or fp8, for the KV cache.")
    ] = None,
) -> None:
    """Continue a prompt with a GPT-2 or Llama model. Only the continuation goes to stdout."""
    if (prompt is None) == (prompts is None):
        raise typer.BadParameter("give either PROMPT or --prompts FILE.")
    if encoding is not None and prompts is None:
        raise typer.BadParameter("--encoding is that of the file of --prompts.")
    settings = dict(map(_setting, assignments or ()))
    if repetition_penalty is not None:
        settings["repetition_penalty"] = repetition_penalty
    tokenizer_settings = {name: settings.pop(name) for name in TOKENIZER_SETTINGS if name in settings}
    sampling = Sampling(temperature, top_k, top_p, seed)
    quantize = checked_kind(quantize)
    stored = cache_dtype(kv_dtype or ("float16" if f16 else "float32"))
    texts = {"": prompt or ""} if prompts is None else read_prompts(prompts, encoding)
    on_gpu = gpu or device is not None or runtime is not None
    engine = GpuEngine(device, runtime) if on_gpu else CpuEngine()
    source = locate(model)
    config, tokenizer = read_config(source), Tokenizer(source, tokenizer_settings)
    # The settings and the prompts are checked before the weights are fetched, which may be a long download.
    chosen = GenerationConfig(source, config.stop_tokens, config.vocabulary).for_request(settings)
    if chat:
        settings = tokenizer.chat.stopping(settings, chosen.stop_tokens)
    encode = tokenizer.chat.encode if chat else tokenizer.encode
    encoded = [_encode(config, encode, place, text) for place, text in texts.items()]
    room = _cache_tokens([slots_needed(config, ids, max_new_tokens) for ids in encoded])
    loaded = freeze_in_place(load_model(source, config, engine, "float16" if f16 else None, quantize), prepare=False)
    generator = Generator(loaded, kv_dtype=stored, cache_tokens=room, max_batch=MAX_BATCH)
    generator._tokenizer = tokenizer
    generator._stepper.take_over_model()
    requests = [generator.submit(ids, max_new_tokens, **vars(sampling), **settings) for ids in encoded]
    start = time.perf_counter()
    for request in requests:
        pieces = tokenizer.continuation(request.prompt, generator._tokens(request))
        for piece in pieces if prompts is None else [one_line("".join(pieces))]:
            print(piece, end="", flush=True)
        print(flush=True)
    _report(requests, time.perf_counter() - start, max_new_tokens, config.context)


def _cache_tokens(needs: list[int]) -> int:
    """Size the KV cache for the largest batch of these requests. The longest one always fits, whatever the cap."""
    batch = sorted(needs, reverse=True)[:MAX_BATCH]
    together = sum(batch) + SLACK * (len(batch) - 1)
    return max(batch[0], MEASURED_TOKENS, min(together, MOST_DEFAULT_TOKENS))


def _setting(assignment: str) -> tuple[str, Any]:
    name, _, value = assignment.partition("=")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        examples = "num_beams=1, add_bos_token=true or " + SYSTEM.command_line(['stop_strings=["."]'])
        raise typer.BadParameter(
            f"--set takes a name and a value in JSON, as in {examples}, not {assignment}."
        ) from None


def _encode(config: DecoderConfig, encode: Callable[[str], list[int]], place: str, text: str) -> list[int]:
    """Return a prompt's token ids. An error starts with `place`, which says where the prompt came from."""
    try:
        check_prompt(config, ids := encode(text))
    except ExprcError as error:
        raise type(error)(error.code, place + error.message) from None
    return ids


def _report(requests: list[Request], seconds: float, max_new_tokens: int, context: int) -> None:
    for request in requests:
        if request.finish_reason == "context":
            stopped = f"Stopped after {len(request.tokens)} of {max_new_tokens} tokens"
            print(f"{stopped}: the model's context of {context} is full.", file=sys.stderr)
    if count := sum(len(request.tokens) for request in requests):
        print(f"{count} tokens in {seconds:.2f} s, {count / seconds:.1f} tokens/s, planning included", file=sys.stderr)
