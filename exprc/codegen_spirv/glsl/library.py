"""This module reads the library of functions in the `.glsl` files beside it, and gives a shader those that it calls.

A file holds one function in each paragraph. A function that mentions the type `real` stands for a float32 and a float64
version, in which `_R` at the end of a name becomes `_f32` or `_f64`, and `$NAME` becomes a value from `_constants`.
Comments that have a line to themselves are left out of the shader.
"""

import functools
import math
import re
import string
from collections.abc import Iterator, Sequence
from fractions import Fraction
from importlib import resources

import numpy as np

from exprc.support.approximations import coefficients
from exprc.support.approximations.constants import LN2, LN10, PI, split_constant

_CALL = re.compile(r"\b(\w+)\(")
_DEFINITION = re.compile(r"^\w[\w ]* (\w+)\(", re.MULTILINE)


def float_literal(number: float | Fraction, bits: int) -> str:
    """Return the GLSL literal for a finite number, as a float of 32 or 64 bits."""
    return f"{float(number)!r}lf" if bits == 64 else str(np.float32(float(number)))


def has_function(name: str) -> bool:
    return name in _functions()


def functions_for(code: str) -> list[str]:
    """Return the definitions of the library functions that `code` needs, each before its first use."""
    found: dict[str, str] = {}

    def include(text: str, caller: str) -> None:
        for name in _CALL.findall(text):
            if name != caller and name not in found and has_function(name):
                include(_functions()[name], name)
                found[name] = _functions()[name]

    include(code, "")
    return list(found.values())


@functools.cache
def _functions() -> dict[str, str]:
    """Return the definition of every library function, by its name."""
    files = [file for file in resources.files(__package__).iterdir() if file.name.endswith(".glsl")]
    paragraphs = [text.strip() for file in files for text in file.read_text("utf-8").split("\n\n")]
    functions = {}
    for bits in (32, 64):
        constants = _constants(bits)
        for paragraph in (*paragraphs, *_polynomials(bits)):
            # Comments stay behind, because a shader's source must be ASCII.
            text = _instantiated(re.sub(r"^ *//.*\n?", "", paragraph, flags=re.MULTILINE), bits, constants)
            if definition := _DEFINITION.search(text):
                functions[definition[1]] = text
    return functions


def _instantiated(template: str, bits: int, constants: dict[str, str]) -> str:
    """Return the version of a function for floats of this many bits."""
    scalar, vector = ("float", "vec") if bits == 32 else ("double", "dvec")
    text = re.sub(r"\breal(\d?)\b", lambda match: vector + match[1] if match[1] else scalar, template)
    return string.Template(re.sub(r"_R\b", f"_f{bits}", text)).substitute(constants)


def _polynomials(bits: int) -> Iterator[str]:
    """Yield a function `<name>_series_R` for each polynomial, which evaluates it by Horner's rule."""
    series: dict[str, Sequence[float]] = {
        "exp": coefficients.EXP_PRECISE[bits],
        "expm1": coefficients.EXPM1[bits],
        "erf": coefficients.ERF[bits],
        "log_erfc": coefficients.LOG_ERFC[bits],
        "sine": coefficients.SINE[bits],
        "cosine": coefficients.COSINE[bits],
        "log1p": coefficients.LOG1P,
        "atanh": coefficients.ATANH,
        "atanh_tail": coefficients.ATANH_PRECISE,
    }
    for name, terms in series.items():
        last, *others = (float_literal(term, bits) for term in reversed(terms))
        steps = "".join(f"    sum = fma(sum, x, {term});\n" for term in others)
        yield f"precise real {name}_series_R(real x) {{\n    real sum = {last};\n{steps}    return sum;\n}}"


def _constants(bits: int) -> dict[str, str]:
    """Return the text of each `$NAME` for floats of this many bits."""
    precision, bias, high_fraction_bits = (24, 127, 23) if bits == 32 else (53, 1023, 20)
    high_bits = precision - 1 - bias.bit_length()  # A number of this many bits has an exact product with any exponent.
    large_angle, piece_bits = (2.0**12, 12) if bits == 32 else (2.0**20, 33)
    reals: dict[str, float | Fraction] = {
        "SMALLEST_NORMAL": 2.0 ** (1 - bias),
        "LOWEST_EXPONENT": -bias - precision,
        "HIGHEST_EXPONENT": bias + 1.25,
        "LN2": LN2,
        "LOG2_E": 1 / LN2,
        "LOG10_E": 1 / LN10,
        "SQRT2": math.sqrt(2),
        "TWO_OVER_PI": 2 / PI,
        "LARGE_ANGLE": large_angle,
        "ERF_IS_ONE": 3.9375 if bits == 32 else 6,
    }
    # These constants need more than one float's precision, so each is given as a sum of two or more.
    pairs = {
        "LN2": (LN2, high_bits),
        "LOG10_2": (LN2 / LN10, high_bits),
        "TWO_THIRDS": (Fraction(2, 3), precision),
        "HALF_PI": (PI / 2, precision),
    }
    for name, (value, width) in pairs.items():
        reals[f"{name}_HIGH"], reals[f"{name}_LOW"] = split_constant(value, width, precision)
    for number, piece in enumerate(split_constant(PI / 2, *[piece_bits] * 4, precision)):
        reals[f"HALF_PI_{number}"] = piece
    words = ((coefficients.TWO_OVER_PI_BITS >> (32 * n)) & 0xFFFFFFFF for n in reversed(range(42)))
    return {name: float_literal(value, bits) for name, value in reals.items()} | {
        "PRECISION": str(precision),
        "BIAS": str(bias),
        "HIGH_FRACTION_BITS": str(high_fraction_bits),
        "DIGIT_BITS": str(precision // 2 - 2),
        "EXPONENT_MASK": f"{(2 * bias + 1) << high_fraction_bits:#x}u",
        "TWO_OVER_PI_WORDS": ", ".join(f"{word:#x}u" for word in words),
    }
