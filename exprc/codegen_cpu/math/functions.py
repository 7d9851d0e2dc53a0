"""This module lists the math functions under the names by which `spell` looks them up.

Each has the name of its op, except that "pow" is the op `power` on floats.
"""

from collections.abc import Callable

from exprc.codegen_cpu.llvm.values import Value
from exprc.codegen_cpu.math.error_function import erf
from exprc.codegen_cpu.math.exponential import exp, exp2, expm1
from exprc.codegen_cpu.math.logarithm import log, log1p, log2, log10
from exprc.codegen_cpu.math.power import power
from exprc.codegen_cpu.math.remainder import fmod
from exprc.codegen_cpu.math.saturating import sigmoid, tanh
from exprc.codegen_cpu.math.trigonometric import cos, sin, tan

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log2": log2,
    "log10": log10,
    "log1p": log1p,
    "sin": sin,
    "cos": cos,
    "tan": tan,
    "tanh": tanh,
    "erf": erf,
    "sigmoid": sigmoid,
    "pow": power,
    "fmod": fmod,
}
