"""The names and labels of the contenders. A library that can be used in several ways is one contender for each."""

from bench.contenders import SUBJECT

FLOAT32 = "exprc-float32"
JAX = "jax"
NUMBA = "numba"
ONNX_RUNTIME = "onnxruntime"
TORCH = "torch"
TORCH_CHANNELS_LAST = "torch-channels-last"
TORCH_COMPILE = "torch.compile"

LABELS = {
    SUBJECT: "exprc",
    FLOAT32: "exprc in float32",
    JAX: "JAX",
    NUMBA: "Numba",
    ONNX_RUNTIME: "ONNX Runtime",
    TORCH: "PyTorch",
    TORCH_CHANNELS_LAST: "PyTorch, channels last",
    TORCH_COMPILE: "torch.compile",
}
