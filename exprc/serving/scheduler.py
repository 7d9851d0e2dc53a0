"""Decides which requests run and which blocks they hold. The oldest is never preempted, so every request ends."""

from collections import deque

from exprc.serving.cache import PagedCache
from exprc.serving.requests import Request


class Scheduler:
    def __init__(self, cache: PagedCache, max_batch: int) -> None:
        self._cache, self._max_batch = cache, max_batch
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0

    def schedule(self) -> list[Request]:
        """The requests that may run now. Each has blocks for all of its tokens."""
        self.retire()
        for request in list(self.running):
            while request in self.running and not self._grow(request):
                self._preempt(self.running[-1])
        # A block is kept back for each that runs, or a request would be let in only to be preempted at once.
        while self.waiting and len(self.running) < self._max_batch and self._grow(self.waiting[0], len(self.running)):
            self.running.append(self.waiting.popleft())
        return self.running

    def retire(self) -> None:
        for request in [request for request in self.running if request.done]:
            self._release(request)

    def _grow(self, request: Request, spare: int = 0) -> bool:
        needed, free = self._cache.blocks_for(request._length) - len(request._blocks), self._cache.free
        if needed and needed + spare > len(free):
            return False
        request._blocks += [free.pop() for _ in range(needed)]
        return True

    def _preempt(self, request: Request) -> None:
        """It keeps its tokens, and reads them again when it resumes."""
        self.waiting.appendleft(request)
        self._release(request)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        self._cache.free += reversed(request._blocks)
        request._blocks, request._cached = [], 0
        self.running.remove(request)
