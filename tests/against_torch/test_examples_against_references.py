"""The examples on real weights give what their reference models give. Both download their checkpoints."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from examples import classify_images, sentence_embeddings
from exprc import jit
from tests.helpers import assert_close

pytestmark = pytest.mark.torch


def test_sentence_embeddings_are_those_of_transformers(engine):
    import torch
    import transformers

    name, sentences = sentence_embeddings.NAME, [*sentence_embeddings.SENTENCES[:2], "Ein Café, très tôt. " * 4, ""]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    given = tokenizer(sentences, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(name).double()(**given).last_hidden_state
    expected = torch.nn.functional.normalize((states * given.attention_mask[..., None]).sum(1))
    assert_close(jit(sentence_embeddings.load(engine))(sentence_embeddings.token_ids(sentences)), expected.numpy())
    long_ids = tokenizer(["word " * 300], truncation=True, max_length=256).input_ids
    assert sentence_embeddings.token_ids(["word " * 300]).tolist() == long_ids


def test_the_logits_of_resnet_are_those_of_pytorch(engine, tmp_path):
    """timm needs a torchvision that fits the CPU build of PyTorch, so the reference is its network in `torch.nn`."""
    import torch
    from safetensors.torch import load_file

    from bench.networks.architectures import Library, resnet

    Image.merge("RGB", [Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), x) for x in (9, 30, 99)]).save(
        photo := tmp_path / "fractal.png"
    )
    images = classify_images.pixels(photo)[None]
    theirs = resnet.define(Library.of_torch())
    theirs.load_state_dict(load_file(hf_hub_download(classify_images.NAME, "model.safetensors")), strict=True)
    with torch.no_grad():
        expected = theirs.eval().double()(torch.from_numpy(images.astype(np.float64))).numpy()
    assert_close(jit(classify_images.load(engine))(images), expected, 1e-4)
