"""The rows of the table and their bars."""

from collections.abc import Mapping
from dataclasses import dataclass

from bench.networks.contenders import FLOAT32, JAX, NUMBA, ONNX_RUNTIME, TORCH, TORCH_CHANNELS_LAST, TORCH_COMPILE


@dataclass(frozen=True)
class Row:
    title: str
    workload: str  # the name of a module, which the package's docstring describes
    arguments: tuple[object, ...]
    bars: Mapping[str, float | None]  # by peer: the least that its time over exprc's may be, or None just to show it
    tolerance: float = 1e-4  # as a share of a value's size plus the typical size
    first_call: float | None = None  # the most seconds that exprc's first call may take on an empty cache


def _model(title: str, architecture: str, shape: tuple[int, ...], bars: Mapping[str, float | None], *sizes: int) -> Row:
    return Row(title, "bench.networks.models", (f"bench.networks.architectures.{architecture}", shape, *sizes), bars)


def _convolution(title: str, kind: str, shape: tuple[int, ...], window: int) -> Row:
    return Row(title, "bench.networks.convolutions", (kind, shape, window), _PYTORCH_AT_ITS_BEST)


def _lstm(title: str, kind: str, shape: tuple[int, int, int], first_call: float | None = None) -> Row:
    return Row(title, "bench.networks.lstm", (kind, shape), {TORCH: 1.0}, first_call=first_call)


_PYTORCH_AT_ITS_BEST = {TORCH: 1.0, TORCH_CHANNELS_LAST: 1.0}
_DEPTHWISE = (8, 96, 56, 56)
_DENSE = (8, 64, 56, 56)

ROWS = (
    _model("ResNet-50, batch 1", "resnet", (1, 3, 224, 224), {ONNX_RUNTIME: 1.0}),
    _model("ResNet-50, batch 8", "resnet", (8, 3, 224, 224), {ONNX_RUNTIME: 1.0}),
    _model("MiniLM-L6, 8×128", "minilm", (8, 128), {TORCH_COMPILE: 1.3, ONNX_RUNTIME: None}),
    _model("MiniLM-L6, 1×16", "minilm", (1, 16), {ONNX_RUNTIME: 1.5}),
    _model("MobileNetV2, 224×224", "mobilenet", (1, 3, 224, 224), {ONNX_RUNTIME: 0.9}),
    _model("MobileNetV2, 3 of 191×157", "mobilenet", (3, 3, 191, 157), {ONNX_RUNTIME: 0.9}),
    _model("U-Net, 173×211", "unet", (1, 3, 173, 211), {ONNX_RUNTIME: 0.9}),
    _model("depthwise 3×3 layer, 8×96×56×56", "depthwise", _DEPTHWISE, _PYTORCH_AT_ITS_BEST, 96, 3),
    _model("depthwise 7×7 layer, 8×96×56×56", "depthwise", _DEPTHWISE, _PYTORCH_AT_ITS_BEST, 96, 7),
    _convolution("depthwise 3×3 formula, 8×96×56×56", "depthwise", _DEPTHWISE, 3),
    _convolution("depthwise 7×7 formula, 8×96×56×56", "depthwise", _DEPTHWISE, 7),
    _convolution("dense 3×3 formula, 8×64×56×56", "dense", _DENSE, 3),
    _convolution("dense 3×3 formula with both gradients", "training", _DENSE, 3),
    _lstm("LSTM layer's training step, 256×8×128", "layer", (256, 8, 128), first_call=1.5),
    _lstm("LSTM formula's training step, 256×8×128", "formula", (256, 8, 128), first_call=1.5),
    _lstm("LSTM formula's training step, 99×13×200", "formula", (99, 13, 200)),
    Row(
        "selective scan, 2×256×512×16",
        "bench.networks.selective_scan",
        (2, 256, 512, 16),
        {JAX: 1.0, NUMBA: 1.0, TORCH: None},
    ),
    Row("int8 formula, 1×4096×4096, groups of 32", "bench.networks.quantised", (8, 4096, 32), {FLOAT32: 2.0}),
    Row("int4 formula, 1×4096×4096, groups of 32", "bench.networks.quantised", (4, 4096, 32), {FLOAT32: 3.0}),
)
