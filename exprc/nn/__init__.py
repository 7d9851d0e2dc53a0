"""Layers and pretrained models, written in the DSL. Layouts, arguments and `state_dict` keys are PyTorch's."""

from exprc.nn.layers import GELU, Embedding, LayerNorm, Linear, Sequential
from exprc.nn.module import Module
from exprc.nn.parameter import Parameter
from exprc.nn.pretrained.loading import load_pretrained

__all__ = ["GELU", "Embedding", "LayerNorm", "Linear", "Module", "Parameter", "Sequential", "load_pretrained"]
