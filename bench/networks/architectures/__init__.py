"""Networks for exprc's `nn` and for PyTorch's. Each module has `define(library, *sizes)`.

Most are written once for both. For ResNet-50 and MiniLM, exprc runs the models of `examples/`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import exprc
from bench.formulas import Array
from exprc import dsl


@dataclass(frozen=True)
class Library:
    """A Library has the layers, and the few things that exprc and PyTorch name differently."""

    nn: Any
    batch_norm: Callable[[int], Any]
    concatenate: Callable[[Sequence[Array], int], Array]
    engine: exprc.CpuEngine | None = None  # PyTorch has none.

    @classmethod
    def of_exprc(cls, engine: exprc.CpuEngine) -> Self:
        nn = _LayersOn(engine)
        return cls(nn, nn.BatchNorm, dsl.concat, engine)

    @classmethod
    def of_torch(cls) -> Self:
        import torch

        return cls(torch.nn, torch.nn.BatchNorm2d, torch.cat)


class _LayersOn:
    """This stands for `exprc.nn`, and puts the parameters of each layer that it makes on one engine."""

    def __init__(self, engine: exprc.CpuEngine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        layer = getattr(exprc.nn, name)
        has_parameters = "engine" in inspect.signature(layer).parameters
        return functools.partial(layer, engine=self._engine) if has_parameters else layer
