"""How many threads a CPU engine has by default, and how threadpoolctl sees and limits them."""

import weakref

import threadpoolctl

from exprc import config
from exprc.codegen_cpu.runtime.native import Runtime
from exprc.codegen_cpu.runtime.thread_pool import MAX_THREADS
from exprc.engines.cpu.executable import Loader

_loaders: weakref.WeakKeyDictionary[Loader, None] = weakref.WeakKeyDictionary()  # one for each engine that lives


def default_threads(settings: config.Settings) -> int:
    return settings.threads or min(settings.openmp_threads or config.usable_cpus(), MAX_THREADS)


def track_loader(loader: Loader) -> None:
    """Have threadpoolctl report this engine's threads."""
    _loaders[loader] = None


class _Unlimited(int):
    """The number of threads while no limit is set.

    threadpoolctl ends a limit by setting the number that it read before. Only its type tells that from a new limit
    of the same number, which must also hold for a larger engine that is made later.
    """


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """A controller belongs to a shared library. Our pool is in none, so it goes with one that is always loaded."""

    user_api = internal_api = "exprc"
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        """The limit, or else the most threads that any engine uses, a default one included."""
        if Runtime.thread_limit is not None:
            return Runtime.thread_limit
        loaders = [reference() for reference in _loaders.keyrefs()]  # a copy, as another thread may be adding one
        counts = [loader.threads for loader in loaders if loader]
        return _Unlimited(max([default_threads(config.read_settings()), *counts]))

    def set_num_threads(self, num_threads: int) -> None:
        Runtime.limit_threads(None if isinstance(num_threads, _Unlimited) else max(min(num_threads, MAX_THREADS), 1))

    def get_version(self) -> None:
        """It would be that library's."""


def register() -> None:
    threadpoolctl.register(_Controller)
