"""This module decides which requests run, and which blocks of the cache they hold."""

from collections import deque

from exprc.serving.cache import PagedCache
from exprc.serving.requests import Request, SequenceState


class Scheduler:
    """A Scheduler admits sequences in the order of their arrival, and preempts the youngest when blocks run out.

    The oldest is never preempted, so every request ends.
    """

    def __init__(self, cache: PagedCache, max_batch: int) -> None:
        self._cache, self._max_batch = cache, max_batch
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []  # the oldest comes first
        self.preemptions = 0

    def schedule(self) -> list[SequenceState]:
        """Return the sequences that may run now. Each has blocks for all of its tokens."""
        self.retire()
        for sequence in list(self.running):
            while sequence in self.running and not self._grow(sequence):
                self._preempt(self.running[-1])
        # A block is kept back for each that runs, or a request would be let in only to be preempted at once.
        while self.waiting and len(self.running) < self._max_batch and self._grow(self.waiting[0], len(self.running)):
            self.running.append(self.waiting.popleft())
        return self.running

    def retire(self) -> None:
        """Free the blocks of the running sequences that are done."""
        for sequence in [sequence for sequence in self.running if sequence.request.done]:
            self._release(sequence)

    def withdraw(self, request: Request) -> None:
        """Take the request out of the queue, if it is waiting."""
        for sequence in self.waiting.copy():  # another thread may submit one meanwhile
            if sequence.request is request:
                self.waiting.remove(sequence)
                return

    def _grow(self, sequence: SequenceState, spare: int = 0) -> bool:
        """Give the sequence the blocks that it lacks, if `spare` would still be free. Return whether it has enough."""
        free = self._cache.free
        needed = self._cache.blocks_for(sequence.length) - len(sequence.blocks)
        if needed and needed + spare > len(free):
            return False
        sequence.blocks += [free.pop() for _ in range(needed)]
        return True

    def _preempt(self, sequence: SequenceState) -> None:
        """Free the sequence's blocks, and queue it first. It keeps its tokens, and reads them again when it resumes."""
        self.waiting.appendleft(sequence)
        self._release(sequence)
        self.preemptions += 1

    def _release(self, sequence: SequenceState) -> None:
        self._cache.free += reversed(sequence.blocks)
        sequence.blocks, sequence.cached = [], 0
        self.running.remove(sequence)
