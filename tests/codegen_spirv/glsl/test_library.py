"""The library's functions, where a card's arithmetic differs from a software device's."""

import numpy as np
import pytest

from exprc import dsl
from exprc.codegen_spirv.glsl import writer
from exprc.codegen_spirv.limits.profiles import Profile
from tests.codegen_cpu.math.harness import reference, ulp_errors
from tests.helpers import assert_same, value
from tests.stacks import has_float64, new_gpu_engine

TINY, LARGEST = np.finfo(np.float32).tiny, np.finfo(np.float32).max
SPECIAL = np.float32([0, -0.0, 1, -1, 3, np.inf, -np.inf, np.nan, TINY, LARGEST, 1 - 2**-24, 1 + 2**-23, 2 - 2**-23])

# A fused multiply-add, and a result that is moved by up to `units` units, as far as the bits of `by` say.
LIKE_A_CARD = """
#define fma(a, b, c) float(double(a) * double(b) + double(c))
float moved(float x, float by, uint units) {
    uint bits = floatBitsToUint(x), near = bits + (floatBitsToUint(by) >> 1) % (2u * units + 1u) - units;
    return x == 0.0 || isinf(x) || isnan(x) ? x : uintBitsToFloat(min(near, bits & 0x80000000u | 0x7f800000u));
}
"""
INEXACT = {
    "dividend / divisor": "moved(dividend / divisor, dividend, 2u)",
    "1.0 / divisor": "moved(1.0 / divisor, divisor, 2u)",
    "sqrt(square)": "moved(sqrt(square), square, 1u)",
}


@pytest.fixture(params=["as it is", "like a card"])
def device(request, gpu, monkeypatch, new_process):
    """A software device can be made to fuse as a card does, and to be as far off in its quotients and roots."""
    functions_for = writer.functions_for

    def inexact_functions_for(code):
        exact = text = "\n\n".join(functions_for(code))
        for operation, inexact in INEXACT.items():
            text = text.replace(operation, inexact)
        assert text != exact
        return [LIKE_A_CARD, text]

    if request.param == "like a card":
        if gpu._gpu.runtime.adapter.kind != "software" or not has_float64(gpu):
            pytest.skip("this takes a software device with float64")
        monkeypatch.setattr(writer, "functions_for", inexact_functions_for)
    return gpu


def normal_floats(count, seed):
    """Floats of either sign and of every exponent."""
    generator = np.random.default_rng(seed)
    magnitudes = generator.integers(TINY.view(np.uint32), LARGEST.view(np.uint32), count, np.uint32).view(np.float32)
    return magnitudes * generator.choice(np.float32([-1, 1]), count)


def test_quotients_are_correctly_rounded(device):
    x, y, k = normal_floats(50_000, 0), normal_floats(50_000, 1), np.arange(1, 1001, dtype=np.float32)
    # 1 over the float before a power of two lies as near to a tie as a quotient can.
    a, b = np.hstack([[x, y], [x, x], [41 * k, 0 * k + 41], [*map(np.ravel, np.meshgrid(SPECIAL, SPECIAL))]])
    with np.errstate(all="ignore"):
        expected = a / b
    counted = ~((expected != 0) & (abs(expected) <= TINY))  # A device may flush these to zero.
    assert_same(value(device, dsl.leaf(a) / b)[counted], expected[counted])


def test_square_roots_are_correctly_rounded(device):
    around_one = (np.arange(-500, 500, dtype=np.int32) + np.float32(1).view(np.int32)).view(np.float32)  # near ties
    x = np.hstack([normal_floats(50_000, 0), around_one, SPECIAL])
    with np.errstate(invalid="ignore"):
        assert_same(value(device, dsl.sqrt(dsl.leaf(x))), np.sqrt(x))


def test_the_tangent_of_a_large_angle_is_within_three_ulp(gpu):
    x = np.hstack([np.float32([278006176, -3.0704122e32]), normal_floats(50_000, 0)])
    assert ulp_errors(value(gpu, np.tan(dsl.leaf(x))), reference("tan", x)).max() <= 3


def test_a_choice_by_size_keeps_nan_without_float_controls(stack_name):
    """NVIDIA's driver would make each of these a minimum or a maximum, which drops a NaN."""
    engine = new_gpu_engine(stack_name, profile=Profile())
    a, b = map(np.ravel, np.meshgrid(SPECIAL, SPECIAL))
    x, y = dsl.leaf(a), dsl.leaf(b)
    assert_same(value(engine, np.where(x < y, x, y)), np.where(a < b, a, b))
    assert_same(value(engine, np.where(x < y, y, x)), np.where(a < b, b, a))
    for extreme in (np.minimum, np.maximum):  # Here the driver can tell that the first operand is no NaN.
        assert_same(value(engine, extreme(x > 0, -1 * (y + 2))), extreme(a > 0, -1 * (b + 2)))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.float64)])
def test_a_negative_integer_stays_unsigned_on_its_way_to_a_float(gpu, dtype):
    """NVIDIA's driver would give -1.0 for an int8 of -1 that has become a uint32."""
    x = np.arange(-128, 128)
    pairs = [(x.astype(signed), unsigned) for signed in ("i1", "i2") for unsigned in ("u2", "u4", "u8")]
    results = dsl.compute(gpu, tuple(dsl.leaf(a).astype(unsigned).astype(dtype) for a, unsigned in pairs))
    for result, (a, unsigned) in zip(results, pairs, strict=True):
        assert_same(np.asarray(result), a.astype(unsigned).astype(dtype))
