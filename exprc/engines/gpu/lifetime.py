"""This module keeps calls away from a driver that can no longer take them, and shuts a runtime down.

A driver cannot be called in a forked child, which has none of its threads, or once its runtime has been closed.
"""

import atexit
import contextlib
import weakref
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from exprc.engines.gpu.runtime import Runtime
from exprc.errors import DeviceError
from exprc.support import forks
from exprc.system import SYSTEM

_FORKED = (
    "Vulkan cannot be used in a process that was forked after its parent had used it. "
    "Start the process with multiprocessing's 'spawn' method."
)


class _RefusingLock:
    """This takes the place of a lock, and raises an error for whoever tries to acquire it."""

    def __init__(self, code: str, message: str) -> None:
        self._error = code, message

    def __enter__(self) -> NoReturn:
        raise DeviceError(*self._error)

    def __exit__(self, *_: object) -> None:
        """This is never reached."""


class DriverAccess:
    """Whoever calls the driver holds `lock`.

    Once a call would crash or hang, the lock is replaced by one that raises an error. So callers test nothing, but they
    must read the attribute each time.
    """

    def __init__(self) -> None:
        self.lock: AbstractContextManager[Any] = forks.new_lock()

    def refuse_after_fork(self) -> None:
        """Make the lock raise an error in any child that is forked from now on."""
        _in_use.setdefault(self, None)

    def close_with(self, owner: object, runtime: Runtime) -> None:
        """Refuse after a fork, and also close the runtime when `owner` is collected.

        It is not closed at exit, when tensors may still be read. There it only waits for its work.
        """
        _in_use[self] = runtime
        weakref.finalize(owner, self._close).atexit = False

    def _close(self) -> None:
        with contextlib.suppress(DeviceError), self.lock:
            self.lock = _RefusingLock("engine-closed", "this tensor's engine has been collected as garbage.")
            if runtime := _in_use.pop(self):
                runtime.close()


# These have called a driver. Each has the runtime that it is to close, if there is one.
_in_use: weakref.WeakKeyDictionary[DriverAccess, Runtime | None] = weakref.WeakKeyDictionary()


@atexit.register
def _wait_for_devices() -> None:
    """A driver's threads must be idle before its library is unloaded."""
    for access, runtime in list(_in_use.items()):
        with contextlib.suppress(DeviceError), access.lock:
            if runtime:
                runtime.wait()


def _refuse_in_child() -> None:
    """NVIDIA's driver has an exit handler too. In a child it crashes, and takes the parent's device with it."""
    if _in_use:
        SYSTEM.skip_exit_handlers()
    for access in list(_in_use):
        access.lock = _RefusingLock("forked", _FORKED)


SYSTEM.register_at_fork(after_in_child=_refuse_in_child)
