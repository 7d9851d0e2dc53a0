"""`Generator`: requests in, tokens and text out."""

import functools
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from exprc import ComputeEngine, nn
from exprc.errors import ArgumentError, DeviceError, DTypeError, ExprcError, LimitError
from exprc.nn.pretrained.configuration import generation_stop_tokens
from exprc.nn.pretrained.decoder import Decoder
from exprc.nn.pretrained.tokenizer import Tokenizer
from exprc.serving.cache import PagedCache, cache_dtype
from exprc.serving.requests import Request, Sampling, check_prompt, slots_needed, token_ids, whole_number
from exprc.serving.scheduler import Scheduler
from exprc.serving.steps import Feed, Stepper

Prompt: TypeAlias = str | Sequence[int]
MOST_DEFAULT_TOKENS = 8192


class Generator:
    """Continues prompts with a model, which is a Hugging Face name, a folder, or what `nn.load_pretrained` gave.

    Up to `max_batch` requests decode together, and others wait. The cache has room for `cache_tokens` in all, in blocks
    of `block_size`, as float32, float16 or "fp8". A prompt is read `prefill_chunk` tokens at a time.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        engine: ComputeEngine | None = None,
        kv_dtype: DTypeLike = "float32",
        cache_tokens: int | None = None,
        max_batch: int = 8,
        block_size: int = 16,
        prefill_chunk: int = 128,
    ) -> None:
        dtype, self._chunk = cache_dtype(kv_dtype), whole_number("prefill_chunk", prefill_chunk, 1)
        max_batch, block_size = whole_number("max_batch", max_batch, 1), whole_number("block_size", block_size, 1)
        room = None if cache_tokens is None else whole_number("cache_tokens", cache_tokens, 1)
        if block_size.bit_count() != 1:
            raise ArgumentError("bad-option", f"block_size must be a power of two, not {block_size}.")
        loaded = model if isinstance(model, nn.Module) else nn.load_pretrained(model, engine=engine)
        if not isinstance(loaded, Decoder):
            raise DTypeError(
                "bad-argument", f"a Generator needs a model from nn.load_pretrained, not a {type(model).__name__}."
            )
        if engine not in (None, loaded._engine):
            raise DeviceError("wrong-engine", f"the model is on {loaded._engine!r}, and not on engine=.")
        self._source, self._config = loaded._source, loaded._config
        room = room or min(max_batch * self._config.context, MOST_DEFAULT_TOKENS)
        self._cache = PagedCache(loaded._engine, self._config, -(-room // block_size), block_size, dtype)
        self._stepper, self._scheduler = Stepper(loaded, self._cache), Scheduler(self._cache, max_batch)
        self._stop_tokens = self._config.stop_tokens.union(generation_stop_tokens(self._source) if self._source else ())
        self._lock = threading.RLock()

    @property
    def total_blocks(self) -> int:
        return self._cache.blocks

    @property
    def free_blocks(self) -> int:
        return len(self._cache.free)

    @property
    def cache_bytes(self) -> int:
        return self._cache.bytes

    @property
    def preemptions(self) -> int:
        """How often a request has had to give its blocks up."""
        return self._scheduler.preemptions

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = 50,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Request:
        """Queue text or token ids. A temperature of 0 is greedy. `stop_tokens` replace the model's own."""
        ids = (
            self._tokenizer.encode(prompt)
            if isinstance(prompt, str)
            else token_ids("a prompt that is not text", prompt)
        )
        check_prompt(self._config, ids)
        needed = slots_needed(self._config, ids, count := whole_number("max_new_tokens", max_new_tokens, 0))
        if needed > (room := self._cache.blocks * self._cache.block_size):
            raise LimitError(
                "cache-limit",
                f"the request may need {needed} tokens of cache, which has {room}. Raise cache_tokens.",
            )
        stops = self._stop_tokens if stop_tokens is None else frozenset(token_ids("stop_tokens", stop_tokens))
        request = Request(ids, count, Sampling(temperature, top_k, top_p, seed), stops, self._text, self._cancel)
        with self._lock:
            self._scheduler.waiting.extend([] if request.done else [request])
        return request

    def step(self) -> bool:
        """Read a chunk of one prompt, and decode a token for each request that can. Gives whether work is left."""
        with self._lock:
            running = self._scheduler.schedule()
            reading = [request for request in running if request._length - request._cached > 1]
            decoding = [request for request in running if request not in reading]
            try:
                for requests in filter(None, (reading[:1], decoding)):
                    self._advance(requests)
            finally:
                self._scheduler.retire()
            return bool(self._scheduler.running or self._scheduler.waiting)

    def run(self) -> None:
        """Step until every request is done."""
        while self.step():
            pass

    def stream(self, prompt: Prompt, max_new_tokens: int = 50, **options: Any) -> Iterator[str]:
        """The continuation as it comes, in pieces that never split a character. Closing the iterator cancels it."""
        tokenizer, request = self._tokenizer, self.submit(prompt, max_new_tokens, **options)
        try:
            yield from tokenizer.continuation(request.prompt, self._tokens(request))
        finally:
            request.cancel()

    def generate(self, prompts: str | Iterable[Prompt], max_new_tokens: int = 50, **options: Any) -> Any:
        """The continuation of a text, or a list of those of several prompts, which run together."""
        requests: list[Request] = []
        try:
            for prompt in [prompts] if isinstance(prompts, str) else prompts:
                requests.append(self.submit(prompt, max_new_tokens, **options))
            while not all(request.done for request in requests):
                self.step()
        finally:
            for request in requests:
                request.cancel()
        return requests[0].text if isinstance(prompts, str) else [request.text for request in requests]

    def _tokens(self, request: Request) -> Iterator[int]:
        for number in itertools.count():
            while number == len(request.tokens) and not request.done:
                self.step()
            if number == len(request.tokens):
                return
            yield request.tokens[number]

    def _advance(self, requests: Sequence[Request]) -> None:
        feeds = [Feed(request._uncached()[: self._chunk], request._cached, request._blocks) for request in requests]
        for request, feed, logits in zip(requests, feeds, self._stepper.logits(feeds), strict=True):
            if feed.start + len(feed.tokens) == request._length:
                try:
                    request._extend(logits, self._config.context)
                except ExprcError:
                    request.finish_reason = "error"
                    raise
            request._cached = feed.start + len(feed.tokens)

    def _cancel(self, request: Request) -> None:
        with self._lock:
            if not request.done:
                request.finish_reason = "cancelled"
                if request in self._scheduler.waiting:
                    self._scheduler.waiting.remove(request)
            self._scheduler.retire()

    def _text(self, request: Request) -> str:
        return self._tokenizer.text_after(request.prompt, request.tokens, request.done)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._source is not None
        return Tokenizer(self._source)
