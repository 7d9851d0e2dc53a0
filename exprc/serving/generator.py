"""`Generator`: requests in, tokens and text out."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from exprc import ComputeEngine, nn
from exprc.errors import ArgumentError, BoundsError, DeviceError, DTypeError, ExprcError, LimitError
from exprc.nn.pretrained.decoder import Decoder
from exprc.nn.pretrained.generation import request_settings, stored_settings
from exprc.nn.pretrained.tokenizer import Tokenizer
from exprc.serving.cache import PagedCache, cache_dtype
from exprc.serving.checks import check_prompt, is_sequence, slots_needed, token_ids, whole_number
from exprc.serving.requests import Request
from exprc.serving.sampling import Sampling
from exprc.serving.scheduler import Scheduler
from exprc.serving.steps import Feed, Stepper
from exprc.support import forks
from exprc.support.caches import cached_property
from exprc.support.sizes import ceil_div

Prompt: TypeAlias = str | Sequence[int]
MOST_DEFAULT_TOKENS = 8192
MOST_TOKENS = 1 << 30  # block tables are int32


class Generator:
    """Continues prompts with a model, which is a Hugging Face name, a folder, or what `nn.load_pretrained` gave.

    Up to `max_batch` requests decode together, and others wait. The cache has room for `cache_tokens` in all, in blocks
    of `block_size`, as float32, float16 or "fp8". A prompt is read `prefill_chunk` tokens at a time.
    `tokenizer_settings` replace those of the model's tokenizer_config.json.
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
        tokenizer_settings: Mapping[str, Any] | None = None,
    ) -> None:
        dtype, self._chunk = cache_dtype(kv_dtype), whole_number("prefill_chunk", prefill_chunk, 1)
        max_batch, block_size = whole_number("max_batch", max_batch, 1), whole_number("block_size", block_size, 1)
        room = None if cache_tokens is None else whole_number("cache_tokens", cache_tokens, 1)
        if block_size.bit_count() != 1:
            raise ArgumentError("bad-option", f"block_size must be a power of two, not {block_size}.")
        if not isinstance(tokenizer_settings, Mapping | None):
            raise DTypeError("bad-argument", f"tokenizer_settings must be a dict, not {tokenizer_settings!r}.")
        loaded = model if isinstance(model, nn.Module) else nn.load_pretrained(model, engine=engine)
        if not isinstance(loaded, Decoder):
            raise DTypeError(
                "bad-argument", f"a Generator needs a model from nn.load_pretrained, not a {type(model).__name__}."
            )
        if engine not in (None, loaded._engine):
            raise DeviceError("wrong-engine", f"the model is on {loaded._engine!r}, and not on engine=.")
        self._source, self._config = loaded._source, loaded._config
        room = room or min(max_batch * self._config.context, MOST_DEFAULT_TOKENS)
        if room > MOST_TOKENS:
            raise LimitError("cache-limit", f"cache_tokens is past the limit of {MOST_TOKENS:,}.")
        self._cache = PagedCache(loaded._engine, self._config, ceil_div(room, block_size), block_size, dtype)
        self._stepper, self._scheduler = Stepper(loaded, self._cache), Scheduler(self._cache, max_batch)
        self._stored_settings = stored_settings(self._source, self._config)
        self._tokenizer_settings = dict(tokenizer_settings or {})
        self._lock = forks.new_lock()
        self._cancelling: set[object] = set()  # callers that wait for the lock, which is not fair
        forks.repair_in_child(self, lambda generator: generator._cancelling.clear())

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
        **settings: Any,
    ) -> Request:
        """Queue text or token ids. A temperature of 0 is greedy. `stop_tokens` replace the model's own.

        `settings`, such as `repetition_penalty`, replace those of the model's generation_config.json, and None turns
        one off.
        """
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
        if stop_tokens is not None:
            settings["eos_token_id"] = stops = token_ids("stop_tokens", stop_tokens)
            if not all(0 <= token < self._config.vocabulary for token in stops):
                raise BoundsError("token-out-of-range", f"stop_tokens must be from 0 to {self._config.vocabulary - 1}.")
        chosen = request_settings(self._stored_settings, settings, self._config.vocabulary)
        if chosen.stop_strings:
            _ = self._tokenizer  # a missing one is this call's error, and not that of a step
        sampling = Sampling(temperature, top_k, top_p, seed)
        request = Request(ids, count, sampling, chosen, self._text, self._has_stop_string, self._cancel)
        self._scheduler.waiting.extend([] if request.done else [request])  # which is atomic, so no step is waited for
        return request

    def step(self) -> bool:
        """Read a chunk of one prompt, and decode a token for each request that can. Gives whether work is left."""
        _raise_errors(self._step())
        with self._lock:  # another thread's step may be moving a request between the two
            return bool(self._scheduler.running or self._scheduler.waiting)

    def _step(self) -> list[Request]:
        """Gives the requests that ran."""
        while self._cancelling:
            time.sleep(0)
        with self._lock:
            running = list(self._scheduler.schedule())
            reading = [request for request in running if request._length - request._cached > 1]
            decoding = [request for request in running if request not in reading]
            try:
                for requests in filter(None, (reading[:1], decoding)):
                    self._advance(requests)
            finally:
                self._scheduler.retire()
            return running

    def run(self) -> None:
        """Step until every request is done."""
        while self.step():
            pass

    def stream(self, prompt: Prompt, max_new_tokens: int = 50, **options: Any) -> Iterator[str]:
        """The continuation as it comes, in pieces that never split a character. Closing the iterator cancels it."""

        def pieces() -> Iterator[str]:
            try:
                yield ""
                yield from tokenizer.continuation(request.prompt, self._tokens(request))
            finally:
                request.cancel()

        tokenizer, request = self._tokenizer, self.submit(prompt, max_new_tokens, **options)
        next(started := pieces())  # one that has not started would skip its `finally` when it is closed
        return started

    def generate(self, prompts: Prompt | Iterable[Prompt], max_new_tokens: int = 50, **options: Any) -> Any:
        """The continuation of a prompt, or a list of those of several, which run together."""
        given: list[Any] = list(prompts) if is_sequence(prompts) else [prompts]
        is_one = not is_sequence(prompts) or (bool(given) and isinstance(given[0], int | np.integer))
        requests: list[Request] = []
        try:
            for prompt in [given] if is_one and is_sequence(prompts) else given:
                requests.append(self.submit(prompt, max_new_tokens, **options))
            while not all(request.done for request in requests):
                self._step()
        finally:
            for request in requests:
                request.cancel()
        _raise_errors(requests)
        return requests[0].text if is_one else [request.text for request in requests]

    def _tokens(self, request: Request) -> Iterator[int]:
        for number in itertools.count():
            while number == len(request.tokens) and not request.done:
                self._step()
            if number == len(request.tokens):
                return _raise_errors([request])
            yield request.tokens[number]

    def _advance(self, requests: Sequence[Request]) -> None:
        feeds = [Feed(request._uncached()[: self._chunk], request._cached, request._blocks) for request in requests]
        for request, feed, logits in zip(requests, feeds, self._stepper.logits(feeds), strict=True):
            if feed.start + len(feed.tokens) == request._length:
                try:
                    request._extend(logits, self._config.context)
                except ExprcError as error:
                    request._error, request.finish_reason = error, "error"
            request._cached = feed.start + len(feed.tokens)

    def _cancel(self, request: Request) -> None:
        self._cancelling.add(ticket := object())
        try:
            with self._lock:
                if not request.done:
                    request.finish_reason = "cancelled"
                    if request in self._scheduler.waiting:
                        self._scheduler.waiting.remove(request)
                self._scheduler.retire()
        finally:
            self._cancelling.discard(ticket)

    def _text(self, request: Request) -> str:
        is_whole = request.done
        return "".join(self._tokenizer.continuation(request.prompt, list(request.tokens), is_whole))

    def _has_stop_string(self, request: Request) -> bool:
        strings = request._settings.stop_strings
        return bool(strings) and self._tokenizer.completes(request.prompt + request.tokens, strings)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._source is not None
        return Tokenizer(self._source, self._tokenizer_settings)


def _raise_errors(requests: Iterable[Request]) -> None:
    for request in requests:
        if request._error:
            raise request._error
