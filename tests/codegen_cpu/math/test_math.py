"""The vector math functions are accurate, independent of their lanes, and compile to few instructions."""

import re

import mpmath
import numpy as np
import pytest

from exprc.codegen_cpu.llvm.builder import Module
from exprc.codegen_cpu.llvm.values import F32, F64, U16
from exprc.codegen_cpu.math.functions import FUNCTIONS
from exprc.codegen_cpu.math.narrow import from_narrow, to_narrow
from exprc.codegen_cpu.targets import TARGETS, host_targets
from exprc.ir.graph.dtypes import FLOAT16
from tests.codegen_cpu.math.harness import (
    BINARY,
    add_loop,
    any_floats,
    binary_samples,
    compile_assembly,
    neighbours,
    reference,
    run,
    ulp_errors,
    unary_samples,
)

every_target = pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)
both_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])

ALL_FLOAT16_BITS = np.arange(2**16, dtype=np.uint16)


def to_float16(x):
    return to_narrow(x, FLOAT16)


def float16_to_float32(bits):
    return from_narrow(bits, FLOAT16)


def samples(name, dtype, count):
    return binary_samples(dtype, count) if name in BINARY else (unary_samples(dtype, count),)


def assert_accurate(name, *arguments):
    if arguments[0].dtype == np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("Windows and Apple Silicon lack the wider long double that the float64 reference needs")
    exact = reference(name, *arguments)
    for target in host_targets():
        errors = ulp_errors(run(FUNCTIONS[name], target, *arguments), exact)
        worst = errors.argmax()
        assert errors[worst] <= (0 if name == "fmod" else 3), (target.name, [x[worst] for x in arguments])


def assert_same_floats(actual, expected):
    expected = np.asarray(expected).astype(actual.dtype)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@both_floats
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_are_within_three_ulp_and_special_values_follow_c99(name, dtype):
    assert_accurate(name, *samples(name, dtype, 2_000 if name == "erf" else 10_000))


@pytest.mark.parametrize(("name", "center"), [("sigmoid", -3.43837), ("tanh", 0.5209), ("tan", -8.802969e23)])
def test_arguments_where_cheaper_formulas_pass_three_ulp(name, center):
    assert_accurate(name, neighbours([center], np.float32, 20_000))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_closest_to_a_quarter_turn_keep_their_accuracy(name):
    # The continued fraction of 2**e × 2/π gives the floats of each binade that cancel the most bits.
    for dtype in (np.float32, np.float64):
        limits, angles = np.finfo(dtype), []
        for exponent in range(-limits.nmant, limits.maxexp - limits.nmant):
            with mpmath.workprec(1300):
                numerator, denominator = int(mpmath.ldexp(2 / mpmath.pi, exponent + 200)) % 2**200, 2**200
            previous, mantissa = 0, 1
            while mantissa < 2 ** (limits.nmant + 1):
                angles.append(mantissa * 2.0**exponent)
                digit, remainder = divmod(denominator, numerator)
                previous, mantissa = mantissa, digit * mantissa + previous
                numerator, denominator = remainder, numerator
        assert_accurate(name, np.array(angles, dtype))


@every_target
@both_floats
def test_exact_results_are_exact(target, dtype):
    limits = np.finfo(dtype)
    twos = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    tens = range(11 if dtype == np.float32 else 23)
    cases = {
        "exp": ([0, -0.0, -np.inf, -1e30, -800], [1, 1, 0, 0, 0]),
        "exp2": (twos, np.ldexp(1.0, twos)),
        "expm1": ([-100, -np.inf], [-1, -1]),
        "log": ([1], [0]),
        "log2": (np.ldexp(1.0, twos), twos),
        "log10": ([float(10**k) for k in tens], tens),
        "cos": ([0], [1]),
        "erf": ([6, -100, np.inf], [1, -1, 1]),
        "sigmoid": ([0, 100, np.inf, -800, -np.inf], [0.5, 1, 1, 0, 0]),
    }
    for name, (arguments, expected) in cases.items():
        assert_same_floats(run(FUNCTIONS[name], target, np.array(arguments, dtype)), expected)


@every_target
@both_floats
def test_representable_powers_are_exact(target, dtype):
    limits = np.finfo(dtype)
    largest = 2 ** (limits.nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= largest]
    cases += [(x * x, 0.5, x) for x in range(4000)]
    cases += [(2, y, 2.0**y) for y in range(limits.minexp - limits.nmant, limits.maxexp)]
    cases += [(x, 1, x) for x in unary_samples(dtype, 1000) if np.isfinite(x)]
    x, y, expected = (np.array(column, dtype) for column in zip(*cases, strict=True))
    assert_same_floats(run(FUNCTIONS["pow"], target, x, y), expected)


@every_target
@both_floats
def test_tanh_is_one_as_soon_as_the_true_value_rounds_to_one(target, dtype):
    threshold = (np.finfo(dtype).nmant + 3) * np.log(2) / 2
    x = np.concatenate([neighbours([threshold], dtype, 1000)[1002:], np.linspace(threshold + 1e-5, 100, 50_000)])
    assert (run(FUNCTIONS["tanh"], target, x.astype(dtype)) == 1).all()
    assert (run(FUNCTIONS["tanh"], target, -x.astype(dtype)) == -1).all()


@every_target
@both_floats
@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid", "sin", "cos"])
def test_bounded_functions_never_pass_one(name, target, dtype):
    assert abs(run(FUNCTIONS[name], target, np.linspace(-40, 40, 500_000, dtype=dtype))).max() <= 1


@both_floats
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_lane_depends_on_neither_its_neighbours_nor_their_number(name, dtype):
    arguments = samples(name, dtype, 300)
    order = np.argsort(arguments[0])
    for target in host_targets():
        expected = run(FUNCTIONS[name], target, *arguments)[order]
        for lanes in (2, 4 * target.vector_bytes // np.dtype(dtype).itemsize):
            actual = run(FUNCTIONS[name], target, *(x[order] for x in arguments), lanes=lanes)
            assert_same_floats(actual, expected)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_everything_compiles_without_library_calls(target):
    module = Module(target)
    for element in (F32, F64):
        vector = element.vector(target.vector_bytes // element.bytes)
        for name, emit in FUNCTIONS.items():
            add_loop(module, f"{name}_{vector.suffix}", emit, [vector] * (2 if name in BINARY else 1))
        for type in (element, vector):
            add_loop(module, f"narrow_{type.suffix}", to_float16, [type])
    for type in (U16, U16.vector(8)):
        add_loop(module, f"widen_{type.suffix}", float16_to_float32, [type])
    lines = [line.split() for line in compile_assembly(str(module), target).splitlines()]
    callees = {words[1].lstrip("_") for words in lines if words[:1] in (["callq"], ["bl"])}
    assert callees == {"reduce_large_angles_f32", "reduce_large_angles_f64"}


@every_target
@pytest.mark.parametrize("lanes", [1, 2, 16, 64])
def test_every_float16_widens_exactly(target, lanes):
    actual = run(float16_to_float32, target, ALL_FLOAT16_BITS, lanes=lanes, result_dtype=np.float32)
    assert_same_floats(actual, ALL_FLOAT16_BITS.view(np.float16))


@every_target
@both_floats
@pytest.mark.parametrize("lanes", [1, 2, 16])
def test_float16_rounds_once_to_nearest_even(target, dtype, lanes):
    with np.errstate(all="ignore"):
        values = ALL_FLOAT16_BITS.view(np.float16).astype(dtype)
        ties = [*(values[:-1] + values[1:]) / 2, 65520, -65520]
        x = np.concatenate([values, neighbours(ties, dtype, 1), any_floats(np.random.default_rng(0), dtype, 10_000)])
        expected = x.astype(np.float16)
    assert_same_floats(run(to_float16, target, x, lanes=lanes, result_dtype=np.float16), expected)


@pytest.mark.parametrize("target", [x for x in TARGETS.values() if x.vector_bytes > 16], ids=lambda x: x.name)
def test_spilled_vectors_are_aligned(target):
    module = Module(target)
    add_loop(module, "wide", FUNCTIONS["tanh"], [F32.vector(256)])
    spills = re.findall(r"(vmov\w+)\s+%[yz]mm\d+, -?\d*\(%r[sb]p\)", compile_assembly(str(module), target))
    assert spills and not any(name.startswith(("vmovup", "vmovdqu")) for name in spills)
