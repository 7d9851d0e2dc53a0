"""This module chooses a CPU engine's default number of threads, and lets threadpoolctl see and limit them."""

import weakref

import threadpoolctl

from exprc import config
from exprc.codegen_cpu.runtime.native import Runtime
from exprc.codegen_cpu.runtime.thread_pool import MAX_THREADS
from exprc.engines.cpu.executable import Loader
from exprc.system import SYSTEM

# This holds the loader of each engine that is alive.
_loaders: weakref.WeakKeyDictionary[Loader, None] = weakref.WeakKeyDictionary()


def default_threads(settings: config.Settings) -> int:
    """Return EXPRC_NUM_THREADS, else OMP_NUM_THREADS, else the number of CPUs that this process may use."""
    return settings.threads or min(settings.openmp_threads or SYSTEM.usable_cpus(), MAX_THREADS)


def track_loader(loader: Loader) -> None:
    """Have threadpoolctl report this engine's threads."""
    _loaders[loader] = None


class _Unlimited(int):
    """This is the number of threads while no limit is set.

    threadpoolctl ends a limit by setting the number that it read before. Only its type tells that from a new limit of
    the same number, which must also hold for a larger engine that is made later.
    """


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """This controller presents exprc's thread pool to threadpoolctl.

    A controller belongs to a shared library. Our pool is in none, so it goes with one of NumPy's, which is always
    loaded.
    """

    user_api = internal_api = "exprc"
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        """Return the limit, or else the most threads that any engine uses, a default one included."""
        if Runtime.thread_limit is not None:
            return Runtime.thread_limit
        loaders = [reference() for reference in _loaders.keyrefs()]  # Copy, as another thread may be adding one.
        counts = [loader.threads for loader in loaders if loader]
        return _Unlimited(max([default_threads(config.read_settings()), *counts]))

    def set_num_threads(self, num_threads: int) -> None:
        Runtime.limit_threads(None if isinstance(num_threads, _Unlimited) else max(min(num_threads, MAX_THREADS), 1))

    def get_version(self) -> None:
        """Return no version, because it would be taken for that of NumPy's library."""


def register() -> None:
    """Make threadpoolctl aware of exprc's thread pool."""
    threadpoolctl.register(_Controller)
