"""Loads a model and serves a text with it, for a process whose peak of memory is then read."""

import importlib
from collections.abc import Callable

from bench.worker import resident_bytes
from exprc import CpuEngine
from exprc.serving import Generator

CACHE_TOKENS = 256  # The request fills most of it, so the cache lends the bar no memory that goes untouched.
LATE_IMPORTS = ("llvmlite.binding", "huggingface_hub.file_download", "safetensors", "tokenizers", "ml_dtypes")


def build(threads: int, target: str | None, model: str, quantize: str | None) -> Callable[[], tuple[int, int]]:
    """The call gives the bytes of the cache, and those that importing the packages which exprc loads late took."""
    before = resident_bytes("VmRSS")
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    imported = resident_bytes("VmRSS") - before
    generator = Generator(model, engine=CpuEngine(threads, target), quantize=quantize, cache_tokens=CACHE_TOKENS)

    def serve() -> tuple[int, int]:
        generator.generate("One word after another. " * 40, 32, stop_tokens=())
        return generator.cache_bytes, imported

    return serve
