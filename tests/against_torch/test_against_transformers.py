"""The Llama family's options, on checkpoints that transformers writes."""

import numpy as np
import pytest

from exprc import CpuEngine, nn
from tests.helpers import assert_close, value

pytestmark = pytest.mark.torch

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "hidden_act": "gelu"}),
        ("llama", {"rope_parameters": LLAMA_3 | {"rope_theta": 500.0, "original_max_position_embeddings": 64}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"tie_word_embeddings": True}),
    ],
)
def test_logits(tmp_path, kind, options):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_key_value_heads=1, **options)
    theirs, ids = transformers.AutoModelForCausalLM.from_config(config), np.arange(80).reshape(2, 40) % 47
    for parameter in theirs.parameters():
        parameter.data.normal_(parameter.ndim == 1, 0.2)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    ours = nn.load_pretrained(tmp_path, engine=(engine := CpuEngine()))
    assert_close(value(engine, ours(ids)), theirs(torch.tensor(ids)).logits.detach().numpy(), 1e-4)
