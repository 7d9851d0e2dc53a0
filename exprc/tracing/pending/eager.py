"""Does pending operations with NumPy itself.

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
    """It stands for a lazy array without keeping that alive."""

    number: int


class PendingOperation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # nested as the function's result is
    line: SourceLine | None = None
    effects: int = 0  # how many stores came before it
    error: ExprcError | None = None  # that its values may cause


class Failure(NamedTuple):
    error: BaseException
    effects: int


def with_placeholders(value: Any) -> Any:
    return tree_map(
        lambda x: Placeholder(x._number) if type(x) is LazyArray and x._value is None else to_real(x), value
    )


def _filled(value: Any, values: dict[int, Any]) -> Any:
    return tree_map(lambda x: values[x.number] if type(x) is Placeholder else x, value)


def _keep(results: Any, value: Any, values: dict[int, Any]) -> None:
    if type(results) is Placeholder:
        values[results.number] = value
    elif type(results) in (tuple, list):
        for pair in zip(results, value, strict=True):
            _keep(*pair, values)


def run_eagerly(
    operations: Sequence[PendingOperation], alive: Mapping[int, LazyArray], may_be_handled: bool
) -> Failure | None:
    """Give the lazy arrays their values, up to the first operation that fails."""
    used = [
        [x.number for x in tree_leaves((*each.args, *each.kwargs.values(), each.results)) if type(x) is Placeholder]
        for each in operations
    ]
    last_use = {number: place for place, numbers in enumerate(used) for number in numbers}
    values: dict[int, Any] = {}
    failure = None
    with np.errstate(all="ignore"):  # as in a kernel. The settings of the operation's own line are gone
        for place, operation in enumerate(operations):
            kwargs = {name: _filled(value, values) for name, value in operation.kwargs.items()}
            try:
                _keep(operation.results, operation.function(*_filled(operation.args, values), **kwargs), values)
            except Exception as error:
                coded = with_code(error, operation.error, may_be_handled)
                failure = Failure(coded.with_traceback(traceback_at(operation.line)), operation.effects)
                break
            for number in used[place]:
                if last_use[number] == place and number not in alive:
                    values.pop(number, None)
    for number, lazy in alive.items():
        lazy._value = values.get(number)
    return failure
