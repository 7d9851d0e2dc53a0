"""Lets threadpoolctl see and limit the CPU engines' threads."""

import threadpoolctl

from exprc.codegen_cpu.runtime.native import Runtime
from exprc.codegen_cpu.runtime.threads import MAX_THREADS
from exprc.config import Settings, read_settings, usable_cpus


def default_threads(settings: Settings) -> int:
    return settings.threads or min(usable_cpus(), MAX_THREADS)


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """A controller belongs to a shared library. Our pool is in none, so it goes with one that is always loaded."""

    user_api = internal_api = "exprc"
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return default_threads(read_settings()) if Runtime.thread_limit == MAX_THREADS else Runtime.thread_limit

    def set_num_threads(self, num_threads: int) -> None:
        """The default lifts the limit, because that is how the end of a `with` block restores it."""
        Runtime.limit_threads(
            MAX_THREADS if num_threads == default_threads(read_settings()) else max(min(num_threads, MAX_THREADS), 1)
        )

    def get_version(self) -> None:
        """It would be that library's."""


def register() -> None:
    threadpoolctl.register(_Controller)
