"""Serves language models: a paged KV cache, continuous batching and sampling."""

from exprc.serving.generator import Generator
from exprc.serving.requests import Request

__traceable__ = True  # jit sees into the functions of this package

__all__ = ["Generator", "Request"]
