"""When a driver may no longer be called: in a forked child, which has none of its threads, and after closing."""

import atexit
import contextlib
import os
import weakref
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from exprc.engines.gpu.runtime import Runtime
from exprc.errors import DeviceError
from exprc.support import forks

_FORKED = (
    "Vulkan cannot be used in a process that was forked after its parent had used it. "
    "Start the process with multiprocessing's 'spawn' method."
)


class _Refusal:
    """Stands in for a lock."""

    def __init__(self, code: str, message: str) -> None:
        self._error = code, message

    def __enter__(self) -> NoReturn:
        raise DeviceError(*self._error)

    def __exit__(self, *_: object) -> None:
        """Never reached."""


class Guard:
    """Whoever calls the driver holds `lock`, which raises once that would crash or hang."""

    def __init__(self) -> None:
        self.lock: AbstractContextManager[Any] = forks.new_lock()

    def refuse_after_fork(self) -> None:
        _guards.setdefault(self, None)

    def close_with(self, owner: object, runtime: Runtime) -> None:
        """Not at exit, when tensors may still be read. There the runtime only waits."""
        _guards[self] = runtime
        weakref.finalize(owner, self._close).atexit = False

    def _close(self) -> None:
        with contextlib.suppress(DeviceError), self.lock:
            self.lock = _Refusal("engine-closed", "this tensor's engine has been collected as garbage.")
            if runtime := _guards.pop(self):
                runtime.close()


_guards: weakref.WeakKeyDictionary[Guard, Runtime | None] = weakref.WeakKeyDictionary()


@atexit.register
def _wait_for_devices() -> None:
    """A driver's threads must be idle before its library is unloaded."""
    for guard, runtime in list(_guards.items()):
        with contextlib.suppress(DeviceError), guard.lock:
            if runtime:
                runtime.wait()


def _in_child() -> None:
    for guard in list(_guards):
        guard.lock = _Refusal("forked", _FORKED)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
