"""The list in which each field's file collects its programs."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Program(NamedTuple):
    function: Callable[..., Any]
    make: Callable[..., tuple[Any, ...]]
    lengths: dict[str, int]


class Field:
    def __init__(self) -> None:
        self.members: list[Program] = []

    def add(self, make: Callable[..., tuple[Any, ...]], *, small: int, full: int) -> Callable[[Any], Any]:
        """Registers a function. `make(rng, n)` gives its arguments, where `n` is `small` or `full`."""

        def register(function: Any) -> Any:
            self.members.append(Program(function, make, {"small": small, "full": full}))
            return function

        return register
