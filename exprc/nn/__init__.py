"""This package has layers, models and training. Its layouts, arguments and `state_dict` keys are PyTorch's.

It is written with `exprc.dsl` alone.
"""

from exprc.nn.checkpoints.saving import load, save
from exprc.nn.freezing import freeze
from exprc.nn.layers.activations import GELU, FeedForward, ReLU, SiLU, Softmax, SquaredReLUGLU, SwiGLU
from exprc.nn.layers.attention import CausalAttention, CrossAttention, LinearAttention, SelfAttention
from exprc.nn.layers.basic import BitLinear, Dropout, Embedding, Flatten, Linear, Sequential
from exprc.nn.layers.convolutions import Conv1d, Conv2d, ConvTranspose2d
from exprc.nn.layers.images import PatchEmbedding
from exprc.nn.layers.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from exprc.nn.layers.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from exprc.nn.layers.positions import ALiBi, LearnedPositions, RotaryPositions, SinusoidalPositions
from exprc.nn.layers.recurrent import GRU, LSTM
from exprc.nn.layers.upsampling import Upsample
from exprc.nn.losses import cross_entropy, mse_loss
from exprc.nn.models import CNN, GPT, MLP, LinearGPT, ViT
from exprc.nn.module import Module, precision_of
from exprc.nn.optimizers.algorithms import SGD, Adam, AdamW, Muon
from exprc.nn.optimizers.clipping import clip_by_norm
from exprc.nn.parameter import Buffer, Parameter
from exprc.nn.precision import PrecisionProfile
from exprc.nn.pretrained.decoder import Decoder, DecoderConfig
from exprc.nn.pretrained.generation import GenerationSettings
from exprc.nn.pretrained.loading import load_pretrained
from exprc.nn.pretrained.tokenizer import Tokenizer
from exprc.nn.training import train_step

__traceable__ = True  # jit sees into the functions of this package

__all__ = [
    "CNN",
    "GELU",
    "GPT",
    "GRU",
    "LSTM",
    "MLP",
    "SGD",
    "ALiBi",
    "Adam",
    "AdamW",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm",
    "BitLinear",
    "Buffer",
    "CausalAttention",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CrossAttention",
    "Decoder",
    "DecoderConfig",
    "Dropout",
    "Embedding",
    "FeedForward",
    "Flatten",
    "GenerationSettings",
    "GroupNorm",
    "LayerNorm",
    "LearnedPositions",
    "Linear",
    "LinearAttention",
    "LinearGPT",
    "MaxPool2d",
    "Module",
    "Muon",
    "Parameter",
    "PatchEmbedding",
    "PrecisionProfile",
    "RMSNorm",
    "ReLU",
    "RotaryPositions",
    "SelfAttention",
    "Sequential",
    "SiLU",
    "SinusoidalPositions",
    "Softmax",
    "SquaredReLUGLU",
    "SwiGLU",
    "Tokenizer",
    "Upsample",
    "ViT",
    "clip_by_norm",
    "cross_entropy",
    "freeze",
    "load",
    "load_pretrained",
    "mse_loss",
    "precision_of",
    "save",
    "train_step",
]
