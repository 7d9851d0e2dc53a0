"""This package serves language models, with a paged KV cache, continuous batching and sampling.

It is written with `exprc.dsl` and `exprc.nn` alone.
"""

from exprc.serving.generator import Generator
from exprc.serving.requests import Request

__traceable__ = True  # jit sees into the functions of this package

__all__ = ["Generator", "Request"]
