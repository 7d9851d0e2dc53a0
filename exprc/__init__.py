"""A fused-expression JIT compiler: NumPy formulas and layer code as vectorised, threaded machine code."""

from exprc import dsl
from exprc.dsl.jit import jit
from exprc.engines.cpu import CpuEngine
from exprc.engines.engine import ComputeEngine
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

__all__ = [
    "BoundsError",
    "ComputeEngine",
    "CpuEngine",
    "DTypeError",
    "Device",
    "DeviceError",
    "ExprcError",
    "InitSpec",
    "InternalError",
    "LimitError",
    "RegistryMissError",
    "ShapeError",
    "Tensor",
    "dsl",
    "jit",
]
