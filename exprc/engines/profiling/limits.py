"""Gives the least time that a device could take for a kernel's bytes, and for its arithmetic."""

import abc

from exprc.engines.profiling.work import Work


class Limits(abc.ABC):
    """A device's Limits are rates that have been measured with loops which share no code with exprc's kernels."""

    @abc.abstractmethod
    def fma(self) -> float:
        """Return the operations on float32 that it does in a second, where an FMA is two."""

    @abc.abstractmethod
    def read(self, working_set: int) -> float:
        """Return the bytes that it reads in a second, when it goes round and round so many bytes."""

    @abc.abstractmethod
    def copy(self, working_set: int, in_place: bool = False) -> float:
        """Return the same for the bytes that a copy reads and writes."""

    def memory_seconds(self, read: int, written: int, working_set: int, in_place: bool = False) -> float:
        """Each byte written is paired with a byte read, and both move at the rate of a copy. The rest are only read."""
        paired = min(read, written)
        reading = (read - paired) / self.read(working_set) if read > paired else 0.0
        return reading + ((written + paired) / self.copy(working_set, in_place) if written else 0.0)

    def least_seconds(self, work: Work, whole_working_set: int) -> tuple[float, float]:
        """Return the least time for a kernel's bytes, and that for its arithmetic.

        A temporary may still be in a cache that holds the kernel's own bytes. An argument or a result was last touched
        a whole run of the plan ago, so it moves at the rate for that plan's working set.
        """
        read, written = (
            sum(size for array, size in counts.items() if array.space == "temporary")
            for counts in (work.read, work.written)
        )
        memory = self.memory_seconds(read, written, work.bytes)
        memory += self.memory_seconds(work.read.total() - read, work.written.total() - written, whole_working_set)
        return memory, (work.flops + work.float64_flops) / self.fma()  # A vector holds half as many float64.
