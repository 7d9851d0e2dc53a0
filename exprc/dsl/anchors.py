"""This module defines anchors, by which code tells `scan-exprs` what a function or a layer is called with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from exprc.errors import DTypeError
from exprc.ir.builders.arguments import shape_of
from exprc.ir.graph.dtypes import as_dtype

Target = TypeVar("Target")


@dataclass(frozen=True, init=False)
class Spec:
    """A Spec is an array's shape and dtype. A registry that is built at one size serves all others."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Any, dtype: DTypeLike = np.float32) -> None:
        object.__setattr__(self, "shape", shape_of(shape))
        object.__setattr__(self, "dtype", as_dtype(dtype).numpy)


class Anchor(NamedTuple):
    """An Anchor is one declared call: its function or layer, its arguments, and whether its gradients are wanted."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool


# The precompiler adds a list here while it imports its sources. At other times, nothing keeps the anchors.
collectors: list[list[Anchor]] = []


def anchor(*args: Any, grad: bool = False, **kwargs: Any) -> Callable[[Target], Target]:
    """Return a decorator that declares a call of a function, a layer, or a layer's class or method.

    Each array is given as a `Spec`, and other arguments are passed as they are. Several anchors declare several
    branches. With `grad`, the call's gradients are declared too. The layers that it uses are compiled in both training
    and evaluation mode. The decorator returns its target unchanged.
    """
    if len(args) == 1 and callable(args[0]) and not kwargs:
        raise DTypeError("bad-anchor", "anchor needs the arguments first, as in @exprc.anchor(exprc.Spec((8, 64))).")

    def declare(target: Target) -> Target:
        if not callable(target):
            raise DTypeError("bad-anchor", f"anchor marks a function or a layer, not a {type(target).__name__}.")
        for anchors in collectors:
            anchors.append(Anchor(target, args, kwargs, grad))
        return target

    return declare
