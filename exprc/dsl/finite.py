"""How a step finds out, on the device, that it is not finite, and takes back what its forward pass has assigned."""

from collections.abc import Sequence
from typing import TypeAlias

from exprc.array.expr import Expr
from exprc.array.functions import isfinite, isnan, select
from exprc.array.live import Live

Assigned: TypeAlias = Sequence[tuple[Live, Expr]]  # each with its value from before, as `with_old_values` gives them


def everywhere(tests: Sequence[Expr], so_far: Expr) -> Expr:
    """Whether `so_far` and every element of the tests are true.

    Each reduction takes in the one before, so that the kernels are the same for any number of tests, and a registry
    holds them for a model of any depth. The last comes first, as a backward pass gives its gradients.
    """
    for test in reversed(tests):
        if test.size:  # all of nothing would be true, whatever came before
            so_far = (test & so_far).all()
    return so_far


def stay_finite(assigned: Assigned) -> list[Expr]:
    """Tests for `everywhere`. An element that was not finite before, as a running maximum starts, may stay so."""
    return [isfinite(new) | (new == old) | isnan(old) for new, old in assigned if new.dtype.kind not in "biu"]


def take_back(assigned: Assigned, unless: Expr) -> None:
    for target, old in assigned:
        target[...] = select(unless, target, old)
