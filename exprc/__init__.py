"""A fused-expression JIT compiler: NumPy formulas and layer code as vectorised, threaded machine code."""

import importlib as _importlib
import typing as _typing

from exprc import dsl
from exprc.dsl.anchors import Spec, anchor
from exprc.dsl.gradients import custom_grad, grad, stop_gradient, value_and_grad
from exprc.engines.cpu.engine import CpuEngine
from exprc.engines.engine import ComputeEngine
from exprc.engines.gpu.engine import GpuEngine
from exprc.engines.primitives.calling import Shader
from exprc.engines.primitives.signatures import Out
from exprc.engines.primitives.table import kernels, register_kernel
from exprc.engines.records import Device, InitSpec
from exprc.engines.tensor import Tensor
from exprc.errors import (
    BoundsError,
    DeviceError,
    DTypeError,
    ExprcError,
    InternalError,
    LimitError,
    RegistryMissError,
    ShapeError,
)
from exprc.store.registries import load_registry
from exprc.tracing.jit import jit

__all__ = [
    "BoundsError",
    "ComputeEngine",
    "CpuEngine",
    "CustomEngine",
    "DTypeError",
    "Device",
    "DeviceError",
    "ExprcError",
    "GpuEngine",
    "InitSpec",
    "InternalError",
    "LimitError",
    "Out",
    "RegistryMissError",
    "Shader",
    "ShapeError",
    "Spec",
    "Step",
    "Tensor",
    "anchor",
    "custom_grad",
    "dsl",
    "grad",
    "gradcheck",
    "jit",
    "kernels",
    "load_registry",
    "nn",
    "open_engine",
    "register_kernel",
    "serving",
    "stop_gradient",
    "value_and_grad",
]

if _typing.TYPE_CHECKING:
    from exprc import nn, serving
    from exprc.dsl.gradcheck import gradcheck
    from exprc.engines.custom.engine import CustomEngine
    from exprc.engines.custom.steps import Step
    from exprc.engines.opening import open_engine
else:
    _HOMES = {
        "gradcheck": "dsl.gradcheck",
        "CustomEngine": "engines.custom.engine",
        "Step": "engines.custom.steps",
        "open_engine": "engines.opening",
    }

    def __getattr__(name):
        """These load on first use, so that other code does not pay for them."""
        if name in ("nn", "serving"):
            return _importlib.import_module(f"exprc.{name}")
        if name in _HOMES:
            return getattr(_importlib.import_module(f"exprc.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'exprc' has no attribute {name!r}")

    def __dir__():
        return __all__
