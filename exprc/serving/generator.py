"""This module has `Generator`, which takes requests, steps the model, and gives their tokens and text."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from exprc import nn
from exprc.dsl import ComputeEngine, new_lock
from exprc.errors import ArgumentError, BoundsError, DeviceError, DTypeError, ExprcError, LimitError
from exprc.serving.cache import PagedCache, cache_dtype
from exprc.serving.checks import check_prompt, is_sequence, slots_needed, token_ids, whole_number
from exprc.serving.requests import Request, SequenceState
from exprc.serving.sampling import Sampling
from exprc.serving.scheduler import Scheduler
from exprc.serving.steps import Feed, Stepper

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, str]]  # text, token ids, or the messages of a chat
MOST_DEFAULT_TOKENS = 8192  # without `cache_tokens`, the cache has room for at most so many
MOST_TOKENS = 1 << 30  # block tables are int32


class Generator:
    """A Generator continues prompts with a model: a Hugging Face name, a folder, or what `nn.load_pretrained` gave.

    Up to `max_batch` requests decode together, and others wait. The cache has room for `cache_tokens` in all, in blocks
    of `block_size`, as float32, float16 or "fp8". A prompt is read `prefill_chunk` tokens at a time.
    `tokenizer_settings` replace those of the model's tokenizer_config.json. `quantize` is that of
    `nn.load_pretrained`. Any thread may call it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        engine: ComputeEngine | None = None,
        quantize: str | None = None,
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
        if isinstance(model, nn.Module):
            loaded = model
        else:
            loaded = nn.load_pretrained(model, engine=engine, quantize=quantize, frozen=True)
        if not isinstance(loaded, nn.Decoder):
            raise DTypeError(
                "bad-argument", f"a Generator needs a model from nn.load_pretrained, not a {type(model).__name__}."
            )
        if engine not in (None, loaded.engine):
            raise DeviceError("wrong-engine", f"the model is on {loaded.engine!r}, and not on engine=.")
        if quantize not in (None, loaded.config.quantize):
            raise ArgumentError(
                "bad-option",
                f"quantize={quantize!r} cannot change a loaded model. Pass 'int8' or 'int4' to nn.load_pretrained.",
            )
        self._model, self._config = loaded, loaded.config
        room = room or min(max_batch * self._config.context, MOST_DEFAULT_TOKENS)
        if room > MOST_TOKENS:
            raise LimitError("cache-limit", f"cache_tokens is past the limit of {MOST_TOKENS:,}.")
        self._cache = PagedCache(loaded.engine, self._config, room, block_size, dtype)
        self._stepper, self._scheduler = Stepper(loaded, self._cache), Scheduler(self._cache, max_batch)
        if loaded is not model:
            self._stepper.take_over_model()
        self._generation_config = loaded.generation_config()
        self._tokenizer_settings = dict(tokenizer_settings or {})
        self._tokenizer: nn.Tokenizer | None = None
        self._lock = new_lock()
        # The lock is not fair, so a step lets the calls of `cancel` that wait for it go first. Each has an entry here
        # with its process's id, because a forked child has the entries and not their threads.
        self._cancelling: dict[object, int] = {}

    @property
    def tokenizer(self) -> nn.Tokenizer:
        """This is the model's tokenizer. It is read on first use, so a model without one can serve token ids."""
        if self._tokenizer is None:
            self._tokenizer = self._model.tokenizer(self._tokenizer_settings)
        return self._tokenizer

    @property
    def total_blocks(self) -> int:
        """This is the number of blocks in the cache."""
        return self._cache.blocks

    @property
    def free_blocks(self) -> int:
        """This is the number of blocks that no request holds."""
        return len(self._cache.free)

    @property
    def cache_bytes(self) -> int:
        """This is the size of the cache. Its memory is touched only as it is used."""
        return self._cache.bytes

    @property
    def preemptions(self) -> int:
        """This counts the times that a request has had to give its blocks up."""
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
        chat: bool = False,
        **settings: Any,
    ) -> Request:
        """Queue a prompt of text or token ids, and return its request.

        A temperature of 0 is greedy. `stop_tokens` replace the model's own. `settings`, such as `repetition_penalty`,
        replace those of the model's generation_config.json, and None turns one off. With `chat`, the prompt is a user's
        message or a list of messages, which go through the model's chat template, and the answer ends with its turn.
        """
        ids = self._ids_of(prompt, chat)
        check_prompt(self._config, ids)
        max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 0)
        needed, room = slots_needed(self._config, ids, max_new_tokens), self._cache.blocks * self._cache.block_size
        if needed > room:
            raise LimitError(
                "cache-limit",
                f"the request may need {needed} tokens of cache, which has {room}. Raise cache_tokens.",
            )
        if stop_tokens is not None:
            settings["eos_token_id"] = stops = token_ids("stop_tokens", stop_tokens)
            if not all(0 <= token < self._config.vocabulary for token in stops):
                raise BoundsError("token-out-of-range", f"stop_tokens must be from 0 to {self._config.vocabulary - 1}.")
        chosen = self._generation_config.for_request(settings)
        if chat:
            chosen = self._generation_config.for_request(self.tokenizer.chat.stopping(settings, chosen.stop_tokens))
        tokenizer = self.tokenizer if chosen.stop_strings else None
        sampling = Sampling(temperature, top_k, top_p, seed)
        request = Request(ids, self._text, self._cancel)
        if max_new_tokens:
            # Appending is atomic, so this need not wait for the lock, which a running step holds.
            self._scheduler.waiting.append(SequenceState(request, max_new_tokens, sampling, chosen, tokenizer))
        else:
            request.finish_reason = "length"
        return request

    def _ids_of(self, prompt: Any, chat: bool) -> list[int]:
        if type(chat) is not bool:
            raise DTypeError("bad-argument", f"chat must be True or False, not {chat!r}.")
        if chat:
            return self.tokenizer.chat.encode(prompt)
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return token_ids("a prompt that is not text", prompt)

    def step(self) -> bool:
        """Read a chunk of one prompt, and decode a token for each request that can. Return whether work is left."""
        _raise_errors(self._step())
        with self._lock:  # another thread's step may be moving a request between the two
            return bool(self._scheduler.running or self._scheduler.waiting)

    def _step(self) -> list[Request]:
        """Take one step, and return the requests that were running. An error is left in its request."""
        while self._cancelling and os.getpid() in self._cancelling.values():
            time.sleep(0)
        with self._lock:
            running = list(self._scheduler.schedule())
            reading = [sequence for sequence in running if sequence.length - sequence.cached > 1]
            decoding = [sequence for sequence in running if sequence not in reading]
            try:
                if reading:
                    self._advance(reading[:1])
                if decoding:
                    self._advance(decoding)
            finally:
                self._scheduler.retire()
            return [sequence.request for sequence in running]

    def run(self) -> None:
        """Step until every request is done."""
        while self.step():
            pass

    def stream(self, prompt: Prompt, max_new_tokens: int = 50, **options: Any) -> Iterator[str]:
        """Yield the continuation as it comes, in pieces that never split a character.

        `options` are those of `submit`. Closing the iterator cancels the request.
        """

        def pieces() -> Iterator[str]:
            try:
                yield ""
                yield from tokenizer.continuation(request.prompt, self._tokens(request))
            finally:
                request.cancel()

        tokenizer, request = self.tokenizer, self.submit(prompt, max_new_tokens, **options)
        started = pieces()
        next(started)  # an iterator that has not started would skip its `finally` when it is closed
        return started

    def generate(self, prompts: Prompt | Iterable[Prompt], max_new_tokens: int = 50, **options: Any) -> Any:
        """Return the continuation of a prompt, or a list of those of several prompts, which run together.

        `options` are those of `submit`.
        """
        is_one = not is_sequence(prompts)
        given: list[Any] = [prompts] if is_one else list(prompts)
        if not is_one and given and isinstance(given[0], int | np.integer | Mapping):  # one prompt's ids or messages
            is_one, given = True, [given]
        requests: list[Request] = []
        try:
            for prompt in given:
                requests.append(self.submit(prompt, max_new_tokens, **options))
            while not all(request.done for request in requests):
                self._step()
        finally:
            for request in requests:
                request.cancel()
        _raise_errors(requests)
        return requests[0].text if is_one else [request.text for request in requests]

    def _tokens(self, request: Request) -> Iterator[int]:
        """Yield the request's tokens, and step whenever the next one has yet to come."""
        for number in itertools.count():
            while number == len(request.tokens) and not request.done:
                self._step()
            if number == len(request.tokens):
                return _raise_errors([request])
            yield request.tokens[number]

    def _advance(self, sequences: Sequence[SequenceState]) -> None:
        """Feed each sequence's next chunk to the model, and choose a token for each that has then been read whole."""
        feeds = [Feed(sequence.uncached()[: self._chunk], sequence.cached, sequence.blocks) for sequence in sequences]
        for sequence, feed, logits in zip(sequences, feeds, self._stepper.logits(feeds), strict=True):
            end = feed.start + len(feed.tokens)
            if end == sequence.length:
                try:
                    sequence.extend(logits, self._config.context)
                except ExprcError as error:
                    sequence.request.error, sequence.request.finish_reason = error, "error"
            sequence.cached = end

    def _cancel(self, request: Request) -> None:
        ticket = object()
        self._cancelling[ticket] = os.getpid()
        try:
            with self._lock:
                if not request.done:
                    request.finish_reason = "cancelled"
                    self._scheduler.withdraw(request)
                self._scheduler.retire()
        finally:
            del self._cancelling[ticket]

    def _text(self, request: Request) -> str:
        is_whole = request.done  # this is read before the tokens, to which another thread's step may add
        return "".join(self.tokenizer.continuation(request.prompt, list(request.tokens), is_whole))


def _raise_errors(requests: Iterable[Request]) -> None:
    for request in requests:
        if request.error:
            raise request.error
