"""Keeps exprc working in the child of a process that forks while its other threads are at work.

A child has only the thread that forked, so what the others held stays held. Every lock of exprc's comes from
`new_lock`, and is simply free in the child. Two things cannot be left half done, and `fork` waits for them: a call
into LLVM, and the import of a module that the child may need. Neither Python nor llvmlite has a public way to wait for
those, so this module looks at their private locks.
"""

import contextlib
import importlib._bootstrap
import itertools
import logging  # noqa: F401, for the order of the hooks below
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from exprc.system import SYSTEM

__traceable__ = True  # jit sees into these functions, because traced code calls them

Owner = TypeVar("Owner")

# A fork waits for imports of these packages and of the standard library, which are all that exprc imports. It does not
# wait for a program's own import, as that may never end.
PACKAGES = {"exprc", "numpy", "ml_dtypes", "platformdirs", "threadpoolctl", "dask"}
PACKAGES |= {"llvmlite", "vulkan", "kp", "pyshaderc"}
PACKAGES |= {"safetensors", "tokenizers", "huggingface_hub", "chardet", "jinja2"}
# No such import takes nearly this long. The limit ends the wait for one that needs a lock held by the forking thread.
LONGEST_WAIT_SECONDS = 60
SECONDS_BETWEEN_TRIES = 0.001

_plugins: set[str] = set()
_repairs: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_module_locks: dict[str, Any] = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
_forking = threading.local()  # Its `held` releases the locks that this thread holds across its fork.


def new_lock() -> AbstractContextManager[Any]:
    """Make a re-entrant lock that a child finds free. What it guards must be usable if its holder stops at any line."""
    lock = threading.RLock()
    repair_in_child(lock, _take_from_lost_thread)
    return lock


def repair_in_child(owner: Owner, repair: Callable[[Owner], None]) -> None:
    """Have every child call `repair(owner)`, for as long as `owner` lives."""
    _repairs[owner] = repair


def wait_for_imports_of(module: str) -> None:
    """Have forks wait for this module and its parents too. Call it before importing another package's entry point."""
    _plugins.update(itertools.accumulate(module.split("."), "{}.{}".format))


def _take_from_lost_thread(lock: Any) -> None:
    if lock.acquire(blocking=False):  # It is free, or this thread holds it.
        lock.release()
    else:
        lock._at_fork_reinit()


def _is_needed(module: str) -> bool:
    package = module.partition(".")[0]
    return package in PACKAGES or package in sys.stdlib_module_names or module in _plugins


def _importers() -> dict[str, int | None]:
    """Map each needed module to the thread that imports it, which is None just before and after the import itself."""
    locks = {module: reference() for module, reference in _module_locks.copy().items() if _is_needed(module)}
    return {module: lock.owner for module, lock in locks.items() if lock}


def _llvm_locks() -> list[Any]:
    llvm = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    return [] if llvm is None else [llvm._lock._lock]


def _try_to_hold_others_out() -> contextlib.ExitStack | None:
    """Take LLVM's lock, or return None if another thread is still in LLVM or in an import.

    No other lock is held, because other libraries' hooks run next, and may wait for a thread that imports or logs.
    """
    with contextlib.ExitStack() as held:
        if set(_importers().values()) - {None, threading.get_ident()}:
            return None
        for lock in _llvm_locks():
            if not lock.acquire(blocking=False):
                return None
            held.callback(lock.release)
        return held.pop_all()


def _before_fork() -> None:
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    while (held := _try_to_hold_others_out()) is None and time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_TRIES)
    _forking.held = held


def _let_others_in() -> None:
    if held := vars(_forking).pop("held", None):  # There is none if Ctrl-C ended the wait.
        held.close()


def _in_child() -> None:
    _let_others_in()
    lost = {module for module, thread in _importers().items() if thread != threading.get_ident()}
    for module in lost:
        _module_locks.pop(module, None)
    for owner, repair in list(_repairs.items()):
        repair(owner)
    for module in reversed([name for name in sys.modules if name in lost]):
        _finish_import(module)


def _finish_import(name: str) -> None:
    """Complete an import that another thread began after the wait had ended. The innermost one must come first."""
    module = sys.modules[name]
    if getattr(module.__spec__, "_initializing", False):
        importlib.reload(module)
    package, _, attribute = name.rpartition(".")
    if package in sys.modules:
        vars(sys.modules[package]).setdefault(attribute, module)


# The latest hook runs first. So we wait before `logging` takes its lock, which many imports need.
SYSTEM.register_at_fork(before=_before_fork, after_in_parent=_let_others_in, after_in_child=_in_child)
