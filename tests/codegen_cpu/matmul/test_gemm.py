"""The tiled product over several loops and with operands in place, with its scratch against guard pages."""

import numpy as np
import pytest

from exprc import CpuEngine, dsl
from exprc.codegen_cpu.matmul.gemm import GemmVariant
from exprc.codegen_cpu.register_tile import register_tile
from exprc.codegen_cpu.targets import TARGETS, host_targets
from tests.codegen_cpu.test_schedules import whole_numbers
from tests.random_expressions.checks import assert_same
from tests.random_expressions.guarded_engine import GuardedEngine


def windows(x, widths, steps=1):
    """Take windows over the last two axes, of an expression or of an array."""
    if not isinstance(x, np.ndarray):
        return dsl.windows(x, widths, steps)
    return np.lib.stride_tricks.sliding_window_view(x, widths, (-2, -1))[..., ::steps, ::steps, :, :]


def in_panels(w):
    return w.transpose(1, 0, 2).reshape(w.shape[1], -1)


def columns_of(x, steps=1):
    rows = windows(x, (3, 3), steps).transpose(0, 2, 3, 1, 4, 5)
    return rows.reshape(*rows.shape[:3], -1)


def filters_gradient(x, g):
    return columns_of(x).reshape(-1, 9 * x.shape[1]).T @ g.reshape(-1, g.shape[-1])


# The function, its operands' shapes for a tile of width `p`, and the variant's fields. None is an operand in place.
CASES = {
    "panels": (lambda a, w: a @ in_panels(w) + 1, lambda p: [(301, 1100), (5, 1100, p)], {"left": None, "right": None}),
    "narrow panels": (lambda a, w: a @ in_panels(w), lambda p: [(139, 70), (9, 70, p // 2)], {"right": None}),
    "panels, packed left": (lambda a, w: (a + 1) @ in_panels(w), lambda p: [(142, 530), (5, 530, p)], {"right": None}),
    "windows": (lambda x, w: columns_of(x, 2) @ w, lambda p: [(2, 61, 19, 16), (549, 5 * p - 2)], {"left": None}),
    "channels first": (
        lambda x, w, y: (columns_of(x) @ in_panels(w)).transpose(0, 3, 1, 2) + y,
        lambda p: [(2, 60, 21, 15), (2, 540, p), (2, 2 * p, 19, 13)],
        {"transposes": True, "swapped": False},
    ),
    "channels first, one block": (
        lambda x, w: (columns_of(x) @ w).transpose(0, 3, 1, 2),
        lambda p: [(3, 30, 37, 9), (270, 2 * p - 1)],
        {"transposes": True},
    ),
    "few filters": (
        lambda x, w: (columns_of(x) @ w).transpose(0, 3, 1, 2),
        lambda p: [(2, 9, 9, 2 * p + 1), (81, 3)],
        {"swapped": True},
    ),
    "few rows, transposed weights": (
        lambda a, w, y: a @ w.T + y,
        lambda p: [(64, 700), (401, 700), (64, 401)],
        {"swapped": True, "transposes": True, "left": None},
    ),
    "filters' gradient": (filters_gradient, lambda p: [(3, 11, 17, 19), (3, 15, 17, 45)], {}),
    "groups of the depth": (
        lambda a, q, s: a @ (q * s[..., None]).reshape(len(q), -1).T,
        lambda p: [(150, 23 * 24), (77, 23, 24), (77, 23)],
        {"left": None},
    ),
    "groups of the rows": (
        lambda q, s, b: (q * s[:, None]).reshape(-1, q.shape[2]).T @ b,
        lambda p: [(23, 24, 150), (23, 150), (23 * 24, 150)],
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "target", [pytest.param(x.name, marks=[pytest.mark.sweep] * (x != host_targets()[-1])) for x in host_targets()]
)
def test_a_variant_is_exact_and_stays_in_its_memory(target, dtype, name):
    function, shapes, fields = CASES[name]
    width = register_tile(TARGETS[target], np.dtype(dtype).itemsize).columns
    operands = whole_numbers(shapes(width), dtype)
    if name == "few filters" and width < 16:
        fields = {"swapped": False}  # Three are not few for such short vectors.
    for threads in (1, 7):
        engine = GuardedEngine(target, threads)
        assert_same(dsl.compute(engine, function(*map(dsl.leaf, operands))), function(*operands))
        variant = engine.schedules[-1].variant
        assert type(variant) is GemmVariant
        assert {field: getattr(variant, field) for field in fields} == fields


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_bits_do_not_depend_on_the_thread_count(name):
    function, shapes, _ = CASES[name]
    numbers, width = np.random.default_rng(0), register_tile(host_targets()[-1], 4).columns
    expr = function(*[dsl.leaf(numbers.standard_normal(shape, np.float32)) for shape in shapes(width)])
    assert len({np.asarray(dsl.compute(CpuEngine(threads), expr)).tobytes() for threads in (1, 2, 7)}) == 1


def test_a_deep_gradient_of_few_filters_is_cut_between_images():
    engine, operands = GuardedEngine(host_targets()[-1].name, 3), whole_numbers([(7, 3, 42, 39), (7, 40, 37, 20)], "f4")
    assert_same(dsl.compute(engine, filters_gradient(*map(dsl.leaf, operands))), filters_gradient(*operands))
    chunks, _ = engine.schedules
    kernel = chunks.launch.kernel
    assert chunks.phases[0] >= 7 and all(kernel.body[number].op != "quotient" for number in kernel.live)
