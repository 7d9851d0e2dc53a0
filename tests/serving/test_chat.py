"""With `chat`, a request's prompt goes through the template, and its answer stops at the end of the turn."""

import json
import os
import subprocess
import sys

import pytest

from exprc import ExprcError
from exprc.serving import Generator
from tests.helpers import refused
from tests.nn.pretrained.tokenizer_folders import write_json
from tests.serving.llamas import LlamaCheckpoint
from tests.stacks import sweep

PROMPT = [*b"(u<|endoftext|>)"]
# In place of END stands a character that the model is going to write, and which is made a special token.
TEMPLATE = "{% for x in messages %}({{ x.role[0] }}{{ x.content }}{{ 'END' if x.role == 'assistant' }}){% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives the folder, the tokens that follow PROMPT, and how many of them come before the turn's end."""
    checkpoint = LlamaCheckpoint(folder := tmp_path_factory.mktemp("chat"))
    tokens = checkpoint.greedy(PROMPT, 12)
    count = next(n for n, x in enumerate(tokens) if n and 64 < x < 127 and x not in [*PROMPT, *tokens[:n], ord("\\")])
    end = chr(tokens[count])
    options = {"chat_template": TEMPLATE.replace("END", end), "additional_special_tokens": [end]}
    return write_json(folder, tokenizer_config=options), tokens, count


def test_an_answer_stops_at_the_end_of_its_turn_unless_told_otherwise(model):
    folder, tokens, count = model
    generator, messages = Generator(folder), [{"role": "user", "content": "<|endoftext|>"}]
    requests = [generator.submit(x, 12, chat=True) for x in ("<|endoftext|>", messages)]
    unstopped = generator.submit(messages, 12, chat=True, stop_tokens=[])
    generator.run()
    assert [(x.prompt, x.tokens, x.finish_reason) for x in requests] == [(PROMPT, tokens[:count], "stop")] * 2
    assert unstopped.tokens == tokens
    assert generator.generate(messages, 12, chat=True) == requests[0].text
    assert generator.generate([messages, "<|endoftext|>"], 12, chat=True) == [requests[0].text] * 2
    with refused(ValueError, "bad-messages"):
        generator.submit(PROMPT, chat=True)
    with refused(ValueError, "bad-messages"):  # The keys of a lone message are not two prompts.
        generator.generate(messages[0], chat=True)
    with refused(TypeError, "bad-ids"):
        generator.generate({"input_ids": PROMPT})
    with refused(TypeError, "bad-argument"):
        generator.submit("a", chat="no")


def run(*arguments):
    command = [sys.executable, "-m", "exprc", "generate", "--chat", *arguments]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONIOENCODING": "utf-8"}
    )


@sweep
def test_the_command_answers_each_prompt(model, tmp_path, warm_programs):
    folder, tokens, count = model
    (path := tmp_path / "prompts").write_text("<|endoftext|>\n" * 2)
    done = run(folder, "--prompts", path)
    expected = "".join(Generator(folder).tokenizer.continuation(PROMPT, tokens[:count]))
    assert [*map(json.loads, done.stdout.splitlines())] == [expected] * 2


@sweep
def test_the_command_refuses_a_model_without_a_template_before_it_reads_weights(tmp_path):
    LlamaCheckpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    done = run(tmp_path, "hello")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith("ExprcError [no-chat-template]: ")


@pytest.mark.slow
def test_smollm2_gives_the_answer_of_transformers():
    try:
        generator = Generator("HuggingFaceTB/SmolLM2-135M-Instruct", cache_tokens=128)
    except ExprcError as error:
        if error.code in ("offline", "download-failed") and not os.environ.get("CI"):
            pytest.skip(error.message)
        raise
    assert generator.generate("What is the capital of France?", chat=True) == "The capital of France is Paris."
