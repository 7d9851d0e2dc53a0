"""This module lets a training step take back what its forward pass has assigned, if the step is not finite.

The test and the choice are expressions, so the device decides and the host never waits for it.
"""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from exprc.array.expr import Expr
from exprc.array.functions import isfinite, select
from exprc.array.tensor_ref import TensorRef
from exprc.tracing.rollback import check_unknown, is_journaled, with_old_values


def all_true(tests: Sequence[Expr], so_far: Expr) -> Expr:
    """Return an expression for whether `so_far` and every element of the tests are true.

    Each reduction takes in the one before, so that the kernels are the same for any number of tests, and a registry
    holds them for a model of any depth. The last test comes first, as a backward pass gives its gradients.
    """
    for test in reversed(tests):
        if test.size:  # `all` of an empty array would be true, whatever came before
            so_far = (test & so_far).all()
    return so_far


def track_assignments(
    function: Callable[[], Any],
    known: MutableMapping[int, TensorRef] | None = None,
    check_new: Callable[[list[Any]], None] | None = None,
) -> tuple[Any, Sequence[tuple[TensorRef, Expr]]]:
    """Return the function's result, and each parameter or buffer that it has assigned, paired with its old value.

    They get their old values back if the function raises. Only a traced call knows of any assignment, so use this in a
    jitted function that is marked with `never_plain`.

    `check_new` is called with the parameters and buffers that the function has used, and whose `id` is not a key of
    `known`. Unless it raises, they are added to `known`. A replay leaves that check out.
    """
    if check_new is None:
        return with_old_values(function)

    def checked() -> Any:
        result = function()
        check_unknown({} if known is None else known, check_new)
        return result

    return with_old_values(checked)


def kept_if_finite(differentiate: Callable[[], tuple[Any, list[Expr]]], has_aux: bool) -> tuple[Any, list[Expr]]:
    """Return a value and its gradients, and take back what the forward pass has assigned unless all are finite.

    An optimizer in a loop of the user's own skips such gradients, but it comes too late for the running statistics.
    """
    if is_journaled():  # the enclosing step decides
        return differentiate()
    (value, gradients), assigned = with_old_values(differentiate)
    if assigned:
        tests = [isfinite(gradient) for gradient in gradients]
        is_finite = all_true(tests, isfinite(value[0] if has_aux else value).all())
        for target, old in assigned:
            target[...] = select(is_finite, target, old)
    return value, gradients
