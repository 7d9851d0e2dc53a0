"""`exprc generate`."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from exprc import CpuEngine, ExprcError, GpuEngine
from exprc.errors import ArgumentError, LimitError
from exprc.nn.pretrained.configuration import read_config
from exprc.nn.pretrained.decoder import DecoderConfig
from exprc.nn.pretrained.loading import load_model
from exprc.nn.pretrained.source import locate, unreadable
from exprc.nn.pretrained.tokenizer import Tokenizer
from exprc.serving import Generator, Request
from exprc.serving.cache import cache_dtype
from exprc.serving.generator import MOST_DEFAULT_TOKENS
from exprc.serving.requests import Sampling, check_prompt, slots_needed
from exprc.serving.steps import MEASURED_TOKENS

MAX_BATCH = 8
MAX_FILE_BYTES = 1 << 26


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a checkpoint's folder.")],
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="The text to continue.")] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A prompt a line, in place of PROMPT. Prints a JSON string a line."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=0, metavar="N", help="Stop after this many tokens.")] = 50,
    temperature: Annotated[float, typer.Option(metavar="T", help="Above 0, sample and do not take the likeliest.")] = 0,
    top_k: Annotated[int, typer.Option(metavar="K", help="Sample among the K likeliest; 0 for all.")] = 0,
    top_p: Annotated[float, typer.Option(metavar="P", help="Sample among the likeliest that add up to P.")] = 1,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Sample the same each time.")] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Run on a Vulkan device.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="That device's index, or a part of its name. Implies --gpu.")
    ] = None,
    runtime: Annotated[
        str | None, typer.Option(metavar="R", help="vulkan (the default) or kompute. Implies --gpu.")
    ] = None,
    f16: Annotated[bool, typer.Option("--f16", help="Store the weights and the KV cache as float16.")] = False,
    kv_dtype: Annotated[
        str | None, typer.Option(metavar="T", help="float32, float16 or fp8, for the KV cache.")
    ] = None,
) -> None:
    """Continue a prompt with a GPT-2 or Llama model. Only the continuation goes to stdout."""
    if (prompt is None) == (prompts is None):
        raise typer.BadParameter("give either PROMPT or --prompts FILE.")
    sampling, stored = (
        Sampling(temperature, top_k, top_p, seed),
        cache_dtype(kv_dtype or ("float16" if f16 else "float32")),
    )
    texts = {"": prompt or ""} if prompts is None else _lines(prompts)
    on_gpu = gpu or device is not None or runtime is not None
    engine, source = GpuEngine(device, runtime) if on_gpu else CpuEngine(), locate(model)
    config, tokenizer = read_config(source), Tokenizer(source)
    # Before the weights, which may be a long download.
    encoded = [_encoded(config, tokenizer, place, text) for place, text in texts.items()]
    needs = sorted((slots_needed(config, ids, max_new_tokens) for ids in encoded), reverse=True)[:MAX_BATCH]
    room = max(needs[0], MEASURED_TOKENS, min(sum(needs) + 32 * (len(needs) - 1), MOST_DEFAULT_TOKENS))
    loaded = load_model(source, config, engine, "float16" if f16 else None)
    generator = Generator(loaded, kv_dtype=stored, cache_tokens=room, max_batch=MAX_BATCH)
    generator._tokenizer = tokenizer
    requests = [generator.submit(ids, max_new_tokens, **vars(sampling)) for ids in encoded]
    start = time.perf_counter()
    for request in requests:
        pieces = tokenizer.continuation(request.prompt, generator._tokens(request))
        for piece in pieces if prompts is None else [_one_line("".join(pieces))]:
            print(piece, end="", flush=True)
        print(flush=True)
    _report(requests, time.perf_counter() - start, max_new_tokens, config.context)


def _one_line(text: str) -> str:
    """JSON leaves Unicode's own line breaks as they are."""
    if not (sys.stdout.encoding or "").lower().startswith("utf"):
        return json.dumps(text)
    return re.sub("[\x85\u2028\u2029]", lambda match: json.dumps(match[0])[1:-1], json.dumps(text, ensure_ascii=False))


def _lines(path: Path) -> dict[str, str]:
    """By where each is. Blank lines are left out."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(data) > MAX_FILE_BYTES:
        raise LimitError("file-limit", f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MB.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        if json.detect_encoding(data) != "utf-8":
            raise ArgumentError("bad-text", f"{path} has bytes that are not Unicode. Save it as UTF-8.") from None
        print(f"{path} is not Unicode, so it is read as Windows-1252.", file=sys.stderr)
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ArgumentError("bad-text", f"{path} is not a text file.")
    lines = (line.lstrip("\ufeff") for line in re.split("\r\n|\r|\n", text))  # joined files each keep their mark
    if not (found := {f"{path}, line {number}: ": line for number, line in enumerate(lines, 1) if line.strip()}):
        raise ArgumentError("empty-prompt", f"{path} has no prompts.")
    return found


def _encoded(config: DecoderConfig, tokenizer: Tokenizer, place: str, text: str) -> list[int]:
    try:
        check_prompt(config, ids := tokenizer.encode(text))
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
