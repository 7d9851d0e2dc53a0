"""This module works out which tokenizer a checkpoint has, and describes it in the format of tokenizer.json.

Unlike the classes of the tokenizers library, that format is stable. The rules are those of transformers 5: the class
that tokenizer_config.json names keeps the file's vocabulary, and splits text in its own way.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exprc.errors import ArgumentError
from exprc.nn.pretrained.added_tokens import add_tokens, token_options
from exprc.nn.pretrained.options import JsonOptions, spelled
from exprc.nn.pretrained.source import CONFIG_FILE, ModelFiles, corrupt, read_json, read_text
from exprc.nn.pretrained.tokenizer_classes import AS_STORED, CLASSES, GPT2, QWEN2, TokenizerClass

OPTIONS_FILE = "tokenizer_config.json"
ENDS = ("add_bos_token", "add_eos_token")
_REFUSED = ("auto_map", "fast_tokenizer_files", "fix_mistral_regex")
_SPLITTING = ("add_prefix_space", "legacy", "split_special_tokens")
TOKENIZER_SETTINGS = ("tokenizer_class", *ENDS, *_SPLITTING, "chat_template", *_REFUSED)


def describe_tokenizer(source: ModelFiles, given: Mapping[str, Any]) -> tuple[Path, dict[str, Any], JsonOptions]:
    """Return the vocabulary's file, the description, and the settings, with `given` in place of the stored ones."""
    options = _options(source, OPTIONS_FILE).overriding(given, TOKENIZER_SETTINGS)
    config = _options(source, CONFIG_FILE)
    _refuse_unsupported(options, config)
    if path := source.find("tokenizer.json"):
        description = _checked(path, read_json(path))
        kind = _class_for(description, options, config)
    else:
        path, description = _older_files(source, options, config)
        kind = GPT2
    options = token_options(source, options, kind.special_tokens)
    description = add_tokens(kind.rebuilt(description, options), source, options, kind.resets_flags)
    # A tokenizer saved during training may pad or cut its input, which would change a prompt in silence.
    return path, description | {"padding": None, "truncation": None}, options


def way_past(name: str, value: Any) -> str:
    """Return the part of an error message that says how to override a tokenizer setting."""
    return f"give Generator tokenizer_settings={ {name: value} }, or use --set {name}={spelled(value)}"


def check_text(text: str) -> None:
    """Refuse text that no tokenizer takes, as that of a command's argument is if its bytes were not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError("bad-text", f"the prompt is not valid UTF-8 at character {error.start + 1}.") from None


def _options(source: ModelFiles, file: str) -> JsonOptions:
    path = source.find(file)
    return JsonOptions(path or Path(source.name, file), read_json(path) if path else {})


def _refuse_unsupported(options: JsonOptions, config: JsonOptions) -> None:
    for name in _REFUSED:
        has_effect = name != "fix_mistral_regex" or config.values.get("model_type") == "mistral"
        if options.values.get(name) and has_effect:
            raise options.unsupported(name, f"To go without it, {way_past(name, None)}.")


def _checked(path: Path, description: dict[str, Any]) -> dict[str, Any]:
    """Return the description, after checking the parts that exprc reads itself. The library checks the rest."""
    model, added = description.get("model"), description.get("added_tokens") or []
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if not isinstance(vocabulary, dict | list):
        raise corrupt(path, "it has no vocabulary")
    if isinstance(vocabulary, dict) and not all(type(number) is int for number in vocabulary.values()):
        raise corrupt(path, "a token's id is not a whole number")
    if not (isinstance(added, list) and all(map(_has_content_and_id, added))):
        raise corrupt(path, "an added token lacks its content or its id")
    return description | {"added_tokens": added}


def _has_content_and_id(token: Any) -> bool:
    return isinstance(token, dict) and isinstance(token.get("content"), str) and type(token.get("id")) is int


def _class_name(options: JsonOptions, config: JsonOptions) -> tuple[JsonOptions, str | None]:
    """Return the options that name the tokenizer's class, and the name, which is one for its slow and fast forms."""
    naming = options if options.is_set("tokenizer_class") else config
    name = naming.values.get("tokenizer_class")
    return naming, str(name).removesuffix("Fast") if name else None


def _class_for(description: dict[str, Any], options: JsonOptions, config: JsonOptions) -> TokenizerClass:
    """Return the class whose way of splitting text applies to this checkpoint."""
    naming, name = _class_name(options, config)
    model_type = config.values.get("model_type", "gpt2")
    # For these two types transformers does not trust the checkpoint's word.
    if model_type in ("qwen2", "mistral") and "tokenizer_class" not in options.overridden:
        kind = QWEN2 if model_type == "qwen2" else AS_STORED
    elif name is None:
        kind = GPT2 if model_type == "gpt2" else AS_STORED
    elif name in CLASSES:
        kind = CLASSES[name]
    else:
        advice = f"To use tokenizer.json as it is, {way_past('tokenizer_class', 'TokenizersBackend')}."
        raise naming.unsupported("tokenizer_class", advice)
    if kind is GPT2 and _has_own_steps(description) and not options.optional_switch("add_prefix_space"):
        return dataclasses.replace(kind, parts=None)
    # A class cannot split text for a vocabulary of another sort, as Llama 2's cannot for Llama 3.
    is_byte_level = _is_byte_level([description.get("pre_tokenizer"), description.get("decoder")])
    return kind if "merges" in description["model"] and kind.is_byte_level == is_byte_level else AS_STORED


def _has_own_steps(description: dict[str, Any]) -> bool:
    """Return whether the description splits text in several steps, as SmolLM2's does to split digits off.

    transformers 5 drops them, and so gives ids that the model was not trained on.
    """
    step = description.get("pre_tokenizer")
    return isinstance(step, dict) and step.get("type") == "Sequence"


def _is_byte_level(step: Any) -> bool:
    """Return whether a step of the description, which may be a sequence of steps, works on bytes."""
    if isinstance(step, dict):
        return step.get("type") == "ByteLevel" or any(map(_is_byte_level, step.values()))
    return isinstance(step, list) and any(map(_is_byte_level, step))


def _older_files(source: ModelFiles, options: JsonOptions, config: JsonOptions) -> tuple[Path, dict[str, Any]]:
    """Return the vocabulary's file and a description, from GPT-2's vocab.json and merges.txt."""
    path = source.find("vocab.json")
    merges = source.find("merges.txt") if path else None
    if not (path and merges):
        raise source.missing("tokenizer.json", "It needs that, or vocab.json and merges.txt.")
    _, name = _class_name(options, config)
    if not name:
        name = "Qwen2Tokenizer" if config.values.get("model_type") == "qwen2" else "GPT2Tokenizer"
    others = [end for end in ENDS if options.optional_switch(end) and end not in options.overridden]
    if name != "GPT2Tokenizer":
        others.append(f"the tokenizer_class {name}")
    if others:
        advice = f"vocab.json and merges.txt describe only GPT-2's plain tokenizer, and not one with {others[0]}."
        raise source.missing("tokenizer.json", advice)
    pairs = [
        line.split() for line in read_text(merges).splitlines() if line.strip() and not line.startswith("#version")
    ]
    if odd := next((pair for pair in pairs if len(pair) != 2), None):
        raise corrupt(merges, f"{' '.join(odd)!r} is not a pair of tokens")
    model = {"vocab": read_json(path), "merges": pairs}
    return path, _checked(path, {"version": "1.0", "model": model, "post_processor": None})
