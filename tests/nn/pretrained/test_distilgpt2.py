"""The real weights. Expected values are those of transformers in float32."""

import os
import subprocess
import sys

import numpy as np
import pytest

import exprc
from exprc import dsl, nn
from tests.stacks import new_gpu_engine, slow_on_gpus

NAME = "distilbert/distilgpt2"


def load(engine):
    try:
        return nn.load_pretrained(NAME, engine=engine)
    except exprc.ExprcError as error:
        if error.code in ("offline", "download-failed") and not os.environ.get("CI"):
            pytest.skip(error.message)
        raise


@slow_on_gpus
def test_the_top_logits_are_those_of_transformers(engine):
    model = load(engine)
    logits = np.asarray(dsl.compute(engine, model(dsl.leaf(np.array([[464, 3139, 286, 4881, 318]])))))
    assert logits.shape == (1, 5, 50257)
    top = np.argsort(-logits[0, -1])[:3]
    assert top.tolist() == [262, 1363, 783]
    np.testing.assert_allclose(logits[0, -1, top], [-57.382, -57.741, -58.241], atol=1e-3)


@pytest.mark.parametrize("options", [[], pytest.param(["--gpu"], marks=pytest.mark.slow)], ids=["cpu", "gpu"])
def test_the_continuation_is_that_of_transformers(options):
    """`make test-wheel` has the first tokens on every stack."""
    load(new_gpu_engine() if options else exprc.CpuEngine())
    command = [sys.executable, "-m", "exprc", "generate", NAME, "The capital of France is", "--max-new-tokens", "20"]
    environment = os.environ | {"EXPRC_DEBUG": "validate"}
    done = subprocess.run([*command, *options], encoding="utf-8", capture_output=True, env=environment, check=True)
    assert "[validate]" not in done.stderr
    assert done.stdout == (
        " the capital of the French Republic. The capital of France is the capital of the French Republic. The\n"
    )
