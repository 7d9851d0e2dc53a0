"""How a step finds out, on the device, that it is not finite, and takes back what its forward pass has assigned."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from exprc.array.expr import Expr
from exprc.array.functions import isfinite, select
from exprc.array.tensor_ref import TensorRef
from exprc.tracing.rollback import is_journaled, with_old_values

Assigned: TypeAlias = Sequence[
    tuple[TensorRef, Expr]
]  # each with its value from before, as `with_old_values` gives them


def everywhere(tests: Sequence[Expr], so_far: Expr) -> Expr:
    """Whether `so_far` and every element of the tests are true.

    Each reduction takes in the one before, so that the kernels are the same for any number of tests, and a registry
    holds them for a model of any depth. The last comes first, as a backward pass gives its gradients.
    """
    for test in reversed(tests):
        if test.size:  # all of nothing would be true, whatever came before
            so_far = (test & so_far).all()
    return so_far


def kept_if_finite(differentiate: Callable[[], tuple[Any, list[Expr]]], has_aux: bool) -> tuple[Any, list[Expr]]:
    """A value and its gradients. Unless all are finite, what the forward pass has assigned is taken back.

    An optimizer in a loop of the user's own skips such gradients, but it comes too late for the running statistics.
    """
    if is_journaled():  # the enclosing step decides
        return differentiate()
    (value, gradients), assigned = with_old_values(differentiate)
    if assigned:
        tests = [isfinite(gradient) for gradient in gradients]
        take_back(assigned, unless=everywhere(tests, isfinite(value[0] if has_aux else value).all()))
    return value, gradients


def take_back(assigned: Assigned, unless: Expr) -> None:
    for target, old in assigned:
        target[...] = select(unless, target, old)
