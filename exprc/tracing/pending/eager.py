"""Runs the pending operations *eagerly*: one by one, with NumPy itself.

That is quicker than kernels where there is little to fuse. It also gives a failing operation NumPy's own exception,
after exactly the writes that came before it, and gives another library's arrays their own type.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exprc.errors import ExprcError
from exprc.tracing.error_codes import with_code
from exprc.tracing.frames import SourceLine, traceback_at
from exprc.tracing.values.proxies import LazyArray, to_real, tree_leaves, tree_map


class Placeholder(NamedTuple):
    """A placeholder stands for the lazy array with this number, without keeping that alive."""

    number: int


class PendingOperation(NamedTuple):
    """A call that has not been made. It has placeholders for the lazy arrays among its arguments and results."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # nested as the function's result is
    line: SourceLine | None = None
    stores_before: int = 0  # the number of deferred stores that came before the call
    error: ExprcError | None = None  # has the code for the exception that its operands' values may cause


class Failure(NamedTuple):
    """The exception of an operation that has failed, and the number of deferred stores that came before it."""

    error: BaseException
    stores_before: int


def with_placeholders(value: Any) -> Any:
    """Return a copy of a nested value with a placeholder for each uncomputed lazy array, and real values otherwise."""
    return tree_map(_placeholder_or_real, value)


def _placeholder_or_real(value: Any) -> Any:
    return Placeholder(value._number) if type(value) is LazyArray and value._value is None else to_real(value)


def run_eagerly(
    operations: Sequence[PendingOperation], alive: Mapping[int, LazyArray], may_be_handled: bool
) -> Failure | None:
    """Give the lazy arrays their values, up to the first operation that fails.

    The value of one that is not alive is freed after its last use, as it would have been without `jit`.
    """
    uses = [*map(_numbers_in, operations)]
    last_use = {number: position for position, numbers in enumerate(uses) for number in numbers}
    values: dict[int, Any] = {}
    failure = None
    # Floating-point errors are ignored, as in a kernel, since the settings of each operation's own line are gone.
    with np.errstate(all="ignore"):
        for position, operation in enumerate(operations):
            try:
                _run(operation, values)
            except Exception as error:
                coded = with_code(error, operation.error, may_be_handled)
                failure = Failure(coded.with_traceback(traceback_at(operation.line)), operation.stores_before)
                break
            for number in uses[position]:
                if last_use[number] == position and number not in alive:
                    values.pop(number, None)
    for number, lazy in alive.items():
        lazy._value = values.get(number)
    return failure


def _numbers_in(operation: PendingOperation) -> list[int]:
    """Return the numbers of the lazy arrays that the operation reads or makes."""
    leaves = tree_leaves((*operation.args, *operation.kwargs.values(), operation.results))
    return [leaf.number for leaf in leaves if type(leaf) is Placeholder]


def _run(operation: PendingOperation, values: dict[int, Any]) -> None:
    def filled(leaf: Any) -> Any:
        return values[leaf.number] if type(leaf) is Placeholder else leaf

    kwargs = {name: tree_map(filled, value) for name, value in operation.kwargs.items()}
    _keep(operation.results, operation.function(*tree_map(filled, operation.args), **kwargs), values)


def _keep(placeholders: Any, result: Any, values: dict[int, Any]) -> None:
    """Enter each array of a nested result under the number of its placeholder."""
    if type(placeholders) is Placeholder:
        values[placeholders.number] = result
    elif type(placeholders) in (tuple, list):
        for placeholder, item in zip(placeholders, result, strict=True):
            _keep(placeholder, item, values)
