"""A Vulkan driver's threads and device handles do not survive `fork`, so a child gets an error instead of a hang."""

import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from exprc.errors import DeviceError

Owner = TypeVar("Owner")

_actions: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


class Forked:
    """Stands in for a lock in the child."""

    def __enter__(self) -> NoReturn:
        raise DeviceError(
            "forked",
            "Vulkan cannot be used in a process that was forked after its parent had used it. "
            "Start the process with multiprocessing's 'spawn' method.",
        )

    def __exit__(self, *_: object) -> None:
        """Never reached."""


def when_forked(owner: Owner, action: Callable[[Owner], None]) -> None:
    """Call `action(owner)` in each child that is forked while the owner lives."""
    _actions[owner] = action


def _in_child() -> None:
    for owner, action in list(_actions.items()):
        action(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
