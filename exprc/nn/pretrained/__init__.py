"""This package reads checkpoints in the Hugging Face layout: a configuration, safetensors weights and a tokenizer."""
