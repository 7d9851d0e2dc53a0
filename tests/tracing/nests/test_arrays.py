"""Views, formulas and reductions of small arrays in a serial kernel are NumPy's."""

import itertools

import numpy as np
import pytest

from exprc import CpuEngine, jit
from tests.helpers import python_runs
from tests.stacks import sweep
from tests.tracing.nests.checks import check, ramp

X, A = ramp(40), ramp(12, 12)
TRIPS = 150  # A loop of fewer operations would unroll.


def test_slices_clamp_as_pythons_do():
    def sums(x, bounds):
        out = np.zeros((len(bounds), 5))
        for k, (low, high, step) in enumerate(bounds):
            out[k] = x[low:high].sum(), len(x[low:high:step]), x[high::-2].sum(), len(x[high:low:-3]), x[:low].sum()
        return out

    check(sums, ramp(7), np.array([*itertools.product(range(-9, 10), range(-9, 10), (1, 3))]))


def shifts_onto_itself(x):
    for k in range(1, TRIPS):
        x[1:] += x[:-1]
        x[:-2] = x[2:] % 5
        x[::-1] -= x
        x[k % 40 :] = x[k % 40 :] * 2 % 7
    return x


def swaps_buffers(x):
    old, new, first = x.copy(), np.zeros_like(x), None
    for _ in range(TRIPS):
        new[1:-1] = (old[2:] + old[:-2]) % 11
        old, new = new, old
        kept, x = x, x + old
        first = kept if first is None else first
    return old, new, kept, x, first


def carries_a_view(a):
    rest = a.ravel()
    while len(rest) > 1:
        rest[1] += rest[0]
        rest = rest[1:]
    return rest


def swaps_rows(a):
    for k in range(TRIPS):
        i, j = k % 12, k * 5 % 12
        a[i], a[j] = a[j].copy(), a[i] + 1
        a[:, i], a[:, j] = a[:, j], a[:, i]
        a[[i, 0]] = a[[0, i]]


def broadcasts(a):
    total = 0
    for k in range(TRIPS):
        j = k % 12
        total = (total + a[:, j : j + 1] * a[j] - a[None, 0] + np.outer(a[1], a[:, 2])[::-1]) % 13
    return total


def reduces(a):
    out = np.zeros((TRIPS, 10))
    for k in range(TRIPS):
        part = a[k % 5 :, : 12 - k % 7]
        out[k, :5] = part.sum(), part.max(), part.argmin(), (part > 8).any(), np.count_nonzero(part)
        out[k, 5:] = (
            part.min(0)[1],
            part.mean(axis=1, keepdims=True)[0, 0],
            np.argmax(part[0]),
            part[0] @ part[1],
            (part @ part.T)[1, 2],
        )
    return out


def masks_and_gathers(x):
    order = np.argsort(x, kind="stable")
    for k in range(TRIPS):
        x[x > 5] = k % 4
        x[:5] = np.where(x[order[k % 9 : k % 9 + 5] - 20] < 0, 9, np.clip(x[5:10], -2, 2))
        x[x < -7] += 1
    return x[x > 0]


def turns_complex_numbers(x):
    z = x[:3] + 1j * x[3:6]
    for _ in range(TRIPS):
        z = z.conj() * 1j + z[0].real - z.imag.sum() / 3
        z /= abs(z).max()
    return z


def uses_math_functions(x):
    for _ in range(TRIPS):
        x = np.tanh(x) / 2 + np.exp(-(x**2)) / 4 + np.arctan2(x, 3) / 8 + (abs(x) + 1) ** -1.5 / 8
    return x


def steps_a_small_system(y):
    def slope(state):
        position, speed = state
        return np.array([speed, -position])

    for _ in range(TRIPS):
        y = y + 0.125 * slope(y + slope(y) / 16)
    return y


@pytest.mark.parametrize(
    ("function", "array", "tolerance"),
    [
        (shifts_onto_itself, X, 0),
        (swaps_buffers, X, 0),
        (carries_a_view, A, 0),
        (steps_a_small_system, ramp(2), 0),
        pytest.param(swaps_rows, A, 0, marks=sweep),
        pytest.param(broadcasts, A, 0, marks=sweep),
        pytest.param(reduces, A, 0, marks=sweep),
        pytest.param(reduces, A.astype(np.int16), 0, marks=sweep),
        pytest.param(masks_and_gathers, X, 0, marks=sweep),
        pytest.param(turns_complex_numbers, X, 1e-12, marks=sweep),
        pytest.param(uses_math_functions, X, 1e-14, marks=sweep),
        pytest.param(uses_math_functions, X.astype(np.float32), 1e-6, marks=sweep),
    ],
)
def test_array_work_is_numpys(function, array, tolerance):
    check(function, array, tolerance=tolerance)


def smear(source, target):
    for i in range(1, len(target)):
        target[i] = source[i - 1] + 1
    target[1:] += source[:-1]


@pytest.mark.parametrize(
    "make", [lambda: (X.copy(), X.copy()), lambda: (x := X.copy(), x), lambda: ((x := X.copy())[1:], x[:-1])]
)
def test_arguments_may_share_memory(make, jitted=jit(smear)):  # noqa: B008 (all cases share its replays)
    check(smear, jitted=jitted, make=make)


def row_sums(a):
    out = np.zeros(a.shape[0], a.dtype)
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[i] += a[i, j] * j
    return out


def test_any_layout_is_read_rightly():
    jitted, records = jit(row_sums), np.zeros((9, 9), [("flag", "u1"), ("value", "f8")])
    records["value"] = A[:9, :9]
    for array in (A, A.T, A[::-2, 1:], records["value"], np.broadcast_to(X, (6, 40)), A[:, :1]):
        np.testing.assert_array_equal(jitted(array), row_sums(array))
    np.testing.assert_array_equal(jitted(A.astype(">f8")), row_sums(A))


def test_a_new_size_needs_no_tracing_and_no_kernel():
    engine = CpuEngine()
    jitted = jit(row_sums, engine=engine, fullgraph=True)
    jitted(A)
    compiles = engine.stats().compiles
    with python_runs() as runs:
        for shape in [(100, 7), (5, 300), (0, 9), (3, 2)]:
            np.testing.assert_array_equal(jitted(ramp(*shape)), row_sums(ramp(*shape)))
    assert (runs, engine.stats().compiles) == ([], compiles)


def test_a_million_trips_take_no_more_memory_than_ten():
    def drift(x, steps):
        for _ in range(steps):
            before, x = x, (x + x[::-1]) / 2 + 1
        return x - before

    def peak(steps):
        engine = CpuEngine()
        jitted = jit(drift, engine=engine)
        jitted(X, 1000), jitted(X, 1001)
        blocks = engine.pool_stats().total_blocks
        np.testing.assert_array_equal(jitted(X, steps), np.ones(40))
        assert engine.pool_stats().live_bytes == 0
        return engine.pool_stats().total_blocks - blocks

    assert peak(1_000_000) == peak(10)


@sweep
def test_a_long_sum_is_as_accurate_as_numpys():
    def totals(x):
        out = np.zeros(20, x.dtype)
        for i in range(20):
            out[i] = x[i:].sum()
        return out

    for dtype in (np.float32, np.float64):
        x = np.full(200_000, 0.1, dtype)
        np.testing.assert_allclose(jit(totals)(x), totals(x), rtol=16 * np.finfo(dtype).eps)


def pokes(u, places):
    for place in places:
        u *= 2
        u[place] = 1
        u -= 1


def relaxes(u, places):
    for trip in range(50):  # noqa: B007
        new = np.minimum(u[2:], u[:-2])
        change = np.abs(new - u[1:-1]).max()
        u[1:-1] = new
        if change < len(places):
            break
    return trip, change


@pytest.mark.parametrize("function", [pokes, relaxes])
def test_a_large_loop_in_place_that_may_end_in_several_ways_replays(function):
    check(function, ramp(270_000), np.arange(40) * 900)


def test_fullgraph_takes_such_a_loop_at_once():
    check(pokes, ramp(70_000), np.arange(40) * 900, jitted=jit(pokes, fullgraph=True))
