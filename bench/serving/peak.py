"""Loads a model and serves a text with it, for a process whose peak of memory is then read."""

from collections.abc import Callable

from exprc import CpuEngine
from exprc.serving import Generator

CACHE_TOKENS = 256  # The request fills most of it, so the cache lends the bar no memory that goes untouched.


def build(threads: int, target: str | None, model: str, quantize: str | None) -> Callable[[], int]:
    generator = Generator(model, engine=CpuEngine(threads, target), quantize=quantize, cache_tokens=CACHE_TOKENS)

    def serve() -> int:
        generator.generate("One word after another. " * 40, 32, stop_tokens=())
        return generator.cache_bytes

    return serve
