"""Runs the vector math functions over arrays, and measures them against references in more precision."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import mpmath
import numpy as np

from exprc.codegen_cpu.llvm.builder import Module
from exprc.codegen_cpu.llvm.compiler import Library, _machine, _parse, compile_object, compiler_lock
from exprc.codegen_cpu.llvm.values import I64, POINTER, Type, Value
from exprc.codegen_cpu.targets import Target
from exprc.system.abi import LINUX
from tests.ir.graph.references import function_of

BINARY = ("pow", "fmod")


def element_type(dtype) -> Type:
    return Type(np.dtype(dtype).kind, 8 * np.dtype(dtype).itemsize)


def add_loop(module: Module, name: str, emit: Callable[..., Value], types: Sequence[Type]) -> None:
    """Define `name(count, output, *inputs)`, for a count that is a multiple of the lanes."""
    function = module.function(name, None, I64, POINTER, *[POINTER] * len(types))
    count, output, *inputs = function.parameters
    with function.for_range(0, count, types[0].lanes) as index:
        pairs = zip(types, inputs, strict=True)
        result = emit(*(function.load(type, start.offset(index, type.vector(1))) for type, start in pairs))
        function.store(result, output.offset(index, result.type.vector(1)))


def compile_assembly(source: str, target: Target) -> str:
    """Return the assembly text of the object code that `compile_object` makes for Linux."""
    with compiler_lock:
        return str(_machine(target, LINUX).emit_assembly(_parse(source, target, LINUX)))


@functools.cache
def compiled(emit: Callable[..., Value], target: Target, types: tuple[Type, ...]) -> Library:
    module = Module(target)
    add_loop(module, "loop", emit, types)
    return Library(compile_object(str(module), target), ["loop"])


def run(emit, target: Target, *arrays: np.ndarray, lanes: int | None = None, result_dtype=None) -> np.ndarray:
    lanes = lanes or target.vector_bytes // arrays[0].itemsize
    library = compiled(emit, target, tuple(element_type(x.dtype).vector(lanes) for x in arrays))
    padded = [np.pad(x, (0, -x.size % lanes)) for x in arrays]
    output = np.empty(padded[0].size, result_dtype or arrays[0].dtype)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(arrays)))
    signature(library.address("loop"))(output.size, *(x.ctypes.data for x in (output, *padded)))
    return output[: arrays[0].size]


def reference(name: str, *arrays: np.ndarray) -> np.ndarray:
    wide = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    special = {"erf": _erf, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "pow": np.power}
    with np.errstate(all="ignore"):
        return (special.get(name) or function_of(name))(*(x.astype(wide) for x in arrays))


def _erf(x: np.ndarray) -> np.ndarray:
    result = np.where(abs(x) < 1e-10, x * (2 / np.sqrt(4 * np.arctan(x.dtype.type(1)))), np.sign(x))
    curved = (abs(x) >= 1e-10) & (abs(x) < 7)
    points = x[curved].astype(np.float64).tolist()
    if x.dtype == np.float64:
        result[curved] = list(map(math.erf, points))
    else:
        with mpmath.workprec(70):
            result[curved] = [np.longdouble(str(mpmath.erf(point))) for point in points]
    return result


def ulp_errors(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Errors in units of the exact value's last place. A wrong sign, NaN or infinity is an infinite error."""
    limits = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        exponent = np.frexp(np.clip(abs(exact), limits.smallest_normal, limits.max))[1]
        errors = np.ldexp(abs(actual - exact), limits.nmant + 1 - exponent)
        errors[(exact == 0) & (actual != 0)] = np.inf
        rounded = exact.astype(actual.dtype)
        errors[np.isinf(rounded)] = np.where(actual == rounded, 0, np.inf)[np.isinf(rounded)]
        errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(exact))] = np.inf
        errors[np.isnan(exact) & np.isnan(actual)] = 0
    return errors


def special_values(dtype) -> np.ndarray:
    limits = np.finfo(dtype)
    extremes = [limits.smallest_subnormal, limits.smallest_normal, limits.eps, limits.max, np.inf, np.nan]
    integers = [0, 1, 2, 3, 10, 100, 2.0**limits.nmant + 1, 2.0 ** (limits.nmant + 1) - 1, 1e38]
    values = np.array([*extremes, *integers, 0.5, 1.5, 2.5, 1 - limits.epsneg, 1 + limits.eps], dtype)
    return np.concatenate([values, -values])


def any_floats(random: np.random.Generator, dtype, count: int) -> np.ndarray:
    return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)


def neighbours(centers, dtype, reach: int) -> np.ndarray:
    bits = np.array(centers, dtype).view(f"i{np.dtype(dtype).itemsize}")
    return (bits[:, None] + np.arange(-reach, reach + 1, dtype=bits.dtype)).ravel().view(dtype)


def unary_samples(dtype, count: int, seed: int = 0) -> np.ndarray:
    """About `10 * count` arguments: every magnitude, the curved ranges, and the edges between methods."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    powers = np.array([limits.maxexp, limits.minexp, limits.minexp - limits.nmant - 1, 0.5, 0.25])
    edges = [*powers, *powers * math.log(2), 1, 0.5**0.5, 2**0.5, 2**12, 2**16, 2**20, 2**40]
    turns = np.rint(2 ** random.uniform(0, 42, count // 3)) * (2 * np.arctan(np.longdouble(1)))
    magnitudes = [
        *(random.uniform(0, end, count) for end in (1, 2, 10, 1.1 * limits.maxexp)),
        2 ** random.uniform(-30, 44, count),
        2 ** random.uniform(limits.minexp - limits.nmant, limits.minexp + 2, count // 4),
        1 + random.uniform(-1, 1, count) * 2 ** random.uniform(-limits.nmant, 0, count),
        neighbours(edges, dtype, count // 34),
        neighbours(turns, dtype, 1),
    ]
    values = np.concatenate(magnitudes).astype(dtype)
    values *= random.choice(np.array([-1, 1], dtype), values.size)
    return random.permutation(np.concatenate([values, any_floats(random, dtype, count), special_values(dtype)]))


def binary_samples(dtype, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    bases = unary_samples(dtype, count // 3, seed)
    # These exponents spread the powers over the whole range, whose ends magnify the logarithm's error.
    results = random.uniform(limits.minexp - limits.nmant - 3, limits.maxexp + 3, bases.size)
    integers = random.integers(-40, 40, bases.size)
    with np.errstate(all="ignore"):
        pairs = [
            (abs(bases), results / np.log2(abs(bases))),
            (bases, integers),
            (bases * integers, bases),
            (bases, random.permutation(bases)),
            (any_floats(random, dtype, count), any_floats(random, dtype, count)),
            np.meshgrid(special_values(dtype), special_values(dtype)),
        ]
        x, y = (np.concatenate([part.ravel().astype(dtype) for part in side]) for side in zip(*pairs, strict=True))
    return x, y
