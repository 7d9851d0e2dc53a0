"""This module has `ChatTemplate`, which gives the token ids of a conversation as a model was trained to see them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from exprc.errors import ArgumentError, ExprcError
from exprc.nn.pretrained.added_tokens import named_tokens
from exprc.nn.pretrained.chat.control_tokens import StandIns, any_of, new_aliases, with_aliases
from exprc.nn.pretrained.chat.renderer import Renderer
from exprc.nn.pretrained.options import JsonOptions
from exprc.nn.pretrained.source import ModelFiles, read_text
from exprc.nn.pretrained.tokenizer_files import check_text, way_past

TEMPLATE_FILE = "chat_template.jinja"
_SETTING = "chat_template"
_ANSWER = "The answer is forty-two."  # What a template writes after this text shows how a turn ends.

Conversation: TypeAlias = str | Sequence[Mapping[str, str]]
Encode: TypeAlias = Callable[[str], list[int]]


class ChatTemplate:
    """A ChatTemplate is a model's way to write a conversation as a prompt. `Tokenizer.chat` is one."""

    def __init__(
        self,
        source: ModelFiles,
        options: JsonOptions,
        description: dict[str, Any],
        encode: Encode,
        encoder_of: Callable[[dict[str, Any]], Encode],
    ) -> None:
        """`encode` is that of the tokenizer which is described, and adds no tokens. `encoder_of` makes another."""
        self._template, place = _find_template(source, options)
        self._renderer = Renderer(self._template, place)
        self._description, self._encode, self._encoder_of = description, encode, encoder_of
        self._named_tokens = named_tokens(options)
        added = [token for token in description["added_tokens"] if token["content"].strip()]
        self._special = {token["content"] for token in added if token.get("special")}
        # Some checkpoints do not flag the tokens of their roles as special.
        self._control_ids = {
            token["content"]: token["id"]
            for token in added
            if token.get("special") or token["content"] in self._template
        }
        self._aliases = new_aliases(self._control_ids)
        # These two are made when they are first needed. Few conversations need the tokenizer that knows the aliases.
        self._encode_aliased: Encode | None = None
        self._stop_tokens: frozenset[int] | None = None

    def encode(self, conversation: Conversation) -> list[int]:
        """Return the ids of a user's message, or of a list of {"role": …, "content": …}, and of the assistant's cue.

        A message stays text, even where it spells a control token.
        """
        messages = _checked(conversation)
        texts = [text for message in messages for text in message.values()]
        stand_ins = StandIns([self._template, *texts])
        hidden = []
        for message in messages:
            # A template may look for tokens such as </think> in what the model itself has written.
            tokens = self._special if message["role"] == "assistant" else self._control_ids
            hidden.append({name: stand_ins.hide(text, tokens) for name, text in message.items()})
        prompt = self._render(hidden)
        # A tokenizer that normalises its text can also find a control token in other characters than its own.
        may_be_control = any(not set(self._control_ids.values()).isdisjoint(self._encode(text)) for text in texts)
        if not (stand_ins.are_used or may_be_control):
            return self._encode(prompt)
        if self._encode_aliased is None:
            self._encode_aliased = self._encoder_of(with_aliases(self._description, self._aliases))
        aliased = re.sub(any_of(self._aliases), lambda found: self._aliases[found[0]], prompt)
        return self._encode_aliased(stand_ins.reveal(aliased))

    @property
    def stop_tokens(self) -> frozenset[int]:
        """These end the assistant's turn: the tokenizer's `eos_token`, and the token that follows an answer."""
        if self._stop_tokens is None:
            self._stop_tokens = self._find_stop_tokens()
        return self._stop_tokens

    def _find_stop_tokens(self) -> frozenset[int]:
        turns = [("user", "A question."), ("assistant", _ANSWER), ("user", "Another question.")]
        try:
            sample = self._render([{"role": role, "content": content} for role, content in turns])
        except ExprcError as error:
            if error.code != "chat-refused":  # A template may take only one turn.
                raise
            sample = ""
        ending = re.search(rf"{re.escape(_ANSWER)}\s*({any_of(self._control_ids)})", sample)
        tokens = {self._named_tokens.get("eos_token"), ending and ending[1]}
        return frozenset([number for token, number in self._control_ids.items() if token in tokens])

    def stopping(self, settings: Mapping[str, Any], stop_tokens: frozenset[int]) -> dict[str, Any]:
        """Return a request's settings, so that it stops at the turn's end as well as at the model's `stop_tokens`.

        The caller's own `eos_token_id` stays as it is.
        """
        return {"eos_token_id": sorted(stop_tokens | self.stop_tokens), **settings}

    def _render(self, messages: list[dict[str, str]]) -> str:
        variables = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
        return self._renderer.render(self._named_tokens | variables)


def _find_template(source: ModelFiles, options: JsonOptions) -> tuple[str, str]:
    """Return the template and its place. The caller's comes first, then the file, and then tokenizer_config.json's."""
    is_given = _SETTING in options.overridden
    if not is_given and (path := source.find(TEMPLATE_FILE)):
        template, place = read_text(path), str(path)
    else:
        template, place = _default_template(options), f"the setting {_SETTING}" if is_given else str(options.path)
    if not template.strip():
        raise ExprcError(
            "no-chat-template",
            f"{source.name} has no chat template in {TEMPLATE_FILE} or {options.path.name}. A base model has "
            f"none: use its Instruct or Chat version, or go without chat. To supply one, {way_past(_SETTING, '…')}.",
        )
    return template, place


def _default_template(options: JsonOptions) -> str:
    """Return the setting's one template, or the one that is named "default", or else empty text."""
    value = named = options.values.get(_SETTING)
    if isinstance(value, str | None):
        return value or ""
    if isinstance(value, list) and all(isinstance(x, dict) and isinstance(x.get("name"), str) for x in value):
        named = {each["name"]: each.get("template") for each in value}
    if not (isinstance(named, dict) and all(isinstance(template, str) for template in named.values())):
        raise options.invalid(_SETTING, value, 'text, or a list of objects with a "name" and a "template"')
    if named and "default" not in named:
        raise ExprcError(
            "no-chat-template",
            f'none of the chat templates in {options.path} is named "default": there are {[*named]!r:.200}. '
            f"Rename one, or {way_past(_SETTING, '…')}.",
        )
    return str(named.get("default", ""))


def _checked(conversation: Conversation) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
    if not (isinstance(messages, Sequence) and messages):
        raise ArgumentError("bad-messages", f"a chat is text, or a list of messages, and not {messages!r:.80}.")
    for number, message in enumerate(messages, 1):
        has_fields = isinstance(message, Mapping) and message.keys() == {"role", "content"}
        if not (has_fields and all(isinstance(text, str) for text in message.values())):
            raise ArgumentError(
                "bad-messages", f'message {number} must have just a "role" and a "content" of text: {message!r:.80}.'
            )
        for text in message.values():
            check_text(text)
    return [{"role": str(message["role"]), "content": str(message["content"])} for message in messages]
