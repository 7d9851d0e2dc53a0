"""Anchors: how code tells `scan-exprs` what a function or a layer takes."""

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
    """An array's shape and dtype. A registry that is scanned at one size serves all others."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Any, dtype: DTypeLike = np.float32) -> None:
        object.__setattr__(self, "shape", shape_of(shape))
        object.__setattr__(self, "dtype", as_dtype(dtype).numpy)


class Anchor(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool


# A scan adds a list here while it imports its sources. At other times, anchors are kept by nobody.
collectors: list[list[Anchor]] = []


def anchor(*args: Any, grad: bool = False, **kwargs: Any) -> Callable[[Target], Target]:
    """Declare a call of a function, a layer, or a layer's class or method, which is given back unchanged.

    Each array is a `Spec`, and other arguments are passed as they are. Several anchors declare several branches.
    With `grad`, its gradients are declared too. The layers that the call uses are scanned in training and eval mode.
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
