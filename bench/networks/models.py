"""Models for inference, with seeded weights. PyTorch makes the weights, the expected result and the ONNX file.

The arguments are the name of a module of `architectures`, the input's shape, and any sizes that the model takes.
"""

import importlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

import exprc
from bench.contenders import SUBJECT, Call, aligned_copy
from bench.networks.architectures import Library
from bench.networks.contenders import ONNX_RUNTIME, TORCH_CHANNELS_LAST, TORCH_COMPILE
from bench.networks.expectations import Expected

_WEIGHTS = "weights.safetensors"
_ONNX = "model.onnx"
_OPSET = 20  # the first with GELU as one operator


def _input(architecture: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns token ids if the architecture has a vocabulary, and otherwise images."""
    rng = np.random.default_rng(0)
    vocabulary = getattr(importlib.import_module(architecture), "VOCABULARY", None)
    return rng.standard_normal(shape, np.float32) if vocabulary is None else rng.integers(0, vocabulary, shape)


def expect(folder: Path, architecture: str, shape: tuple[int, ...], *sizes: int) -> Expected:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    torch.manual_seed(0)
    model = importlib.import_module(architecture).define(Library.of_torch(), *sizes).requires_grad_(False)
    x = torch.from_numpy(_input(architecture, shape))
    _calibrate(model, x)
    weights = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    save_file(weights, folder / _WEIGHTS)
    # The older exporter warns that it is old. It takes seconds where the newer takes a minute, for the same operators.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), folder / _ONNX, input_names=["x"], opset_version=_OPSET, dynamo=False)

    # The counter does not see into PyTorch's fused attention.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        result = model.double()(x.double() if x.is_floating_point() else x).numpy()
    tables = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Embedding)]
    elements = sum(array.size for array in weights.values()) - sum(table.numel() for table in tables) + result.size
    return Expected([result], counter.get_total_flops(), x.nbytes + 4 * elements)


def _calibrate(model: Any, x: Any) -> None:
    """Gives each BatchNorm a gain, a bias, and the statistics of `x`, so that activations keep an ordinary size."""
    import torch

    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.25, 0.75)
            layer.bias.normal_(0.25, 0.25)
    model.train()(x)
    model.eval()


def build(
    threads: int,
    target: str | None,
    contender: str,
    folder: Path,
    architecture: str,
    shape: tuple[int, ...],
    *sizes: int,
) -> Call:
    x = _input(architecture, shape)
    if contender == ONNX_RUNTIME:
        return _with_onnx_runtime(threads, folder / _ONNX, x)
    define, weights = importlib.import_module(architecture).define, load_file(folder / _WEIGHTS)
    if contender == SUBJECT:
        engine = exprc.CpuEngine(threads, target)
        model = define(Library.of_exprc(engine), *sizes)
        model.load_state_dict(weights)
        return Call(exprc.jit(exprc.nn.freeze(model), engine=engine, fullgraph=True), (x,))
    return _with_torch(threads, contender, define(Library.of_torch(), *sizes), weights, x)


def _with_onnx_runtime(threads: int, file: Path, x: np.ndarray) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return Call(lambda x: session.run(None, {"x": x})[0], (aligned_copy(x),))


def _with_torch(threads: int, contender: str, model: Any, weights: dict[str, np.ndarray], x: np.ndarray) -> Call:
    import torch

    torch.set_num_threads(threads)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    model, tensor = model.eval().requires_grad_(False), torch.from_numpy(aligned_copy(x))
    if contender == TORCH_CHANNELS_LAST:
        model, tensor = (each.to(memory_format=torch.channels_last) for each in (model, tensor))
    if contender == TORCH_COMPILE:
        model = torch.compile(model, fullgraph=True, dynamic=False)
    return Call(torch.no_grad()(model.__call__), (tensor,))
