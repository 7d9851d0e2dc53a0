"""Tiny tokenizers with chat templates. The other ids are spelled out in tokenizer_folders.py."""

from exprc.nn.pretrained.source import locate
from exprc.nn.pretrained.tokenizer import Tokenizer
from tests.nn.pretrained.tokenizer_folders import FLAGS, byte_pairs, write_json

START, END, THINK = 260, 261, 262
TOKENS = {
    START: {"content": "<|s|>", **FLAGS},
    END: {"content": "<|e|>", **FLAGS},
    THINK: {"content": "<t>", **FLAGS, "special": False},
}
TURNS = (
    "{% for message in messages %}<|s|>{{ message.role[0] }}:{{ message.content }}<|e|>{% endfor %}"
    "{% if add_generation_prompt %}<|s|>a:{% endif %}"
)


def write_tokenizer(folder, template=TURNS, stored=None, **options):
    options = options if stored else {"added_tokens_decoder": TOKENS} | options
    options |= {} if template is None else {"chat_template": template}
    return write_json(
        folder, config={"model_type": "llama"}, tokenizer=stored or byte_pairs(), tokenizer_config=options
    )


def chat_of(folder, *args, **kwargs):
    return Tokenizer(locate(write_tokenizer(folder, *args, **kwargs))).chat


def turn(role, content):
    return [START, *f"{role}:{content}".encode(), END]


CUE = [START, *b"a:"]
