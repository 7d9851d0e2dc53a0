"""exprc is a JIT compiler that runs NumPy formulas and layer code as fused, vectorised and threaded kernels.

`jit` compiles a function, and `grad` differentiates one. `dsl` builds expressions by hand, `nn` has layers and
training, and `serving` generates text. An engine, `CpuEngine` or `GpuEngine`, holds tensors and runs the kernels.
"""

import typing as _typing

from exprc import dsl
from exprc.dsl.anchors import Spec, anchor
from exprc.dsl.gradients import custom_grad, grad, stop_gradient, value_and_grad
from exprc.dsl.kernels import register_kernel
from exprc.engines.cpu.engine import CpuEngine
from exprc.engines.engine import ComputeEngine
from exprc.engines.gpu.engine import GpuEngine
from exprc.engines.primitives.calling import Shader
from exprc.engines.primitives.signatures import Out
from exprc.engines.primitives.table import kernels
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

    def __getattr__(name):
        """Import the larger parts on first use, so that a program which needs none of them does not wait for them."""
        match name:
            case "nn":
                import exprc.nn as found  # `from exprc import nn` would call this function again
            case "serving":
                import exprc.serving as found
            case "gradcheck":
                from exprc.dsl.gradcheck import gradcheck as found
            case "CustomEngine":
                from exprc.engines.custom.engine import CustomEngine as found
            case "Step":
                from exprc.engines.custom.steps import Step as found
            case "open_engine":
                from exprc.engines.opening import open_engine as found
            case _:
                raise AttributeError(f"module 'exprc' has no attribute {name!r}")
        return found

    def __dir__():
        return __all__
