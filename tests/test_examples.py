"""The examples, run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stacks import sweep

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.usefixtures("warm_programs")


def run(name, *arguments, succeeds=True):
    done = subprocess.run([sys.executable, EXAMPLES / name, *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds and "Traceback" not in done.stderr, done.stderr
    return done.stdout if succeeds else done.stderr


def losses(folder):
    return json.loads((folder / "losses.json").read_text())


def test_the_cnn_passes_95_percent_and_resumes_bit_for_bit(tmp_path):
    assert float(re.search(r"([\d.]+)%", run("digits.py", "--out", tmp_path / "whole"))[1]) > 95
    run("digits.py", "--out", tmp_path / "parts", "--steps", 13)
    run("digits.py", "--out", tmp_path / "parts", "--steps", 110, "--resume")  # The rate starts to fall at step 100.
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")[:110]
    assert (tmp_path / "whole/loss.png").read_bytes().startswith(b"\x89PNG")


def test_digits_on_the_gpu_in_float16(vulkan, tmp_path):
    run("digits.py", "--gpu", "--f16", "--model", "mlp", "--steps", 60, "--out", tmp_path)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] / 2


@pytest.mark.parametrize(
    ("encoding", "options"), [("utf-8-sig", []), pytest.param("utf-16", ["--linear"], marks=sweep)]
)
def test_the_character_model_learns_a_text(tmp_path, encoding, options):
    (text := tmp_path / "text").write_text("un café, s'il vous plaît\r\n" * 40, encoding)
    written = run("char_gpt.py", text, "--steps", 40, "--sample", 60, "--out", tmp_path, *options)
    assert written.startswith("un café") and "vous" in written[64:]


def test_resuming_without_a_checkpoint_says_so(tmp_path):
    (text := tmp_path / "text").write_text("ab" * 100)
    assert "cannot read" in run("char_gpt.py", text, "--out", tmp_path / "none", "--resume", succeeds=False)


@pytest.mark.parametrize("options", [[], ["--gpu"]])
def test_the_hand_written_backward_pass_learns(vulkan, options):
    first, *_, last = map(float, re.findall(r"loss (.*)", run("by_hand.py", *options)))
    assert last < first / 20


@pytest.mark.slow
def test_the_closest_sentence_is_the_one_of_like_meaning():
    ranked = run("sentence_embeddings.py", "The cat sleeps.", "Interest rates rose.", "A kitten naps.").splitlines()
    assert [line[8:] for line in ranked] == ["The cat sleeps.", "A kitten naps.", "Interest rates rose."]


@pytest.mark.slow
def test_the_photo_of_a_palace_is_named_so():
    assert re.match(r"china\.jpg\n +[\d.]+%  palace\n", run("classify_images.py"))


@sweep
def test_a_file_that_is_no_photo_is_refused():
    assert "cannot identify image file" in run("classify_images.py", __file__, succeeds=False)
