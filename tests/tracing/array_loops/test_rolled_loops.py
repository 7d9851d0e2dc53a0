"""Python's loops over whole arrays, rolled into the graph, against the same functions without `jit`."""

import cmath
import collections
import itertools
import math
import types

import numpy as np
import pytest

import exprc
from exprc import CpuEngine
from tests.helpers import assert_agrees, assert_alike, call_at, floats, is_rolled

X, Y, TABLE = floats(6, seed=1), floats(6, seed=2), floats(40, 6)
Pair = collections.namedtuple("Pair", "x v")
ROLLED = {}


def rolled(*arguments, level="replay"):
    def add(function):
        ROLLED[function.__name__] = function, arguments or (X,), level
        return function

    return add


@rolled(floats(8, 8), 0.2, 100)
def stencil_in_place(u, alpha, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += alpha * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])


@rolled()
def returns_from_while(m):
    e = m.copy()
    while True:
        step = (e - 0.3 * np.sin(e) - m) / (1 - 0.3 * np.cos(e))
        e -= step
        if np.abs(step).max() < 1e-4:
            return e


@rolled(TABLE.T @ TABLE / 40 + np.eye(6, dtype=np.float32), X)
def breaks_on_a_tolerance(a, b):
    x, r = np.zeros_like(b), b.copy()
    p, rs = r.copy(), r @ r
    for _ in range(100):
        ap = a @ p
        length = rs / (p @ ap)
        x += length * p
        r -= length * ap
        new = r @ r
        if np.sqrt(new) < 1e-6:
            break
        p, rs = r + new / rs * p, new
    return x


@rolled(X, Y)
def writes_at_the_counter(x, v):
    energy = np.empty(50, np.float32)
    for t in range(50):
        v -= 0.1 * x
        x += 0.1 * v
        energy[t] = (v * v).sum()
    return energy, t


@rolled(TABLE)
def reads_the_row_before(table):
    out = np.zeros_like(table)
    for i in range(1, len(table)):
        out[i] = 0.5 * out[i - 1] + table[-i]
        out[i, ::2] += 1
    return out


@rolled(TABLE, floats(45))
def enumerate_zip_and_reversed(table, weights):
    total = np.zeros(6, np.float32)
    for number, (row, weight, back) in enumerate(zip(table, weights, reversed(range(3, 300, 2)), strict=False), 5):
        total = total * 0.5 + row * weight + number - back
    return total


@rolled(TABLE)
def writes_through_its_rows(table):
    for row in table:
        row -= row.mean()
        row *= 0.5


@rolled(X, Y)
def swaps_values(a, b):
    for _ in range(41):
        a, b = b, np.tanh(a) + b * 0.25
    return a, b


@rolled(X, Y)
def swaps_buffers(u, new):
    for _ in range(41):
        new[1:-1] = 0.5 * (u[2:] + u[:-2]) + 0.1
        u, new = new, u
    u[0] = 7  # This shows which of the arguments it is.


@rolled()
def rotates_three_buffers(x):
    before, now, after = x.copy(), x * 2, np.zeros_like(x)
    for t in range(50):
        after[:] = 0.9 * now - 0.2 * before + t
        before, now, after = now, after, before
    return before, now, after


@rolled()
def swaps_buffers_until_a_test_holds(x):
    u, new = x * 0, x * 0
    for _ in range(1000):
        new[1:] = u[1:] + 1
        new[0] = u[0] * 0.5 + x[0]
        u, new = new, u
        if u[1] > 20:
            break
    return u


@rolled()
def changes_type_on_the_first_trip(x):
    total, last = 0.0, None
    for _ in range(60):
        if last is not None:
            total += (x - last).sum()
        last, x = x, np.cos(x)
    return total, last


@rolled()
def starts_with_a_number(x):
    error, count = 1.0, 0
    while error > 1e-3:
        new = np.cos(x)
        error, x = np.abs(new - x).max(), new
        count += 1
    return x, count


@rolled()
def counts_with_pythons_numbers(x):
    t, dt, n = 0.0, 0.1, 0
    while t < 3:
        x = x * 0.5 + t + math.sin(t) * np.cos(n)
        t, n = t + dt, n + 2
    return x, t, n


@rolled()
def continues_and_has_an_else(x):
    for i in range(30):
        if i % 3 == 0:
            continue
        x = x * 0.5 + i // 2
        if x.sum() > 1e6:
            break
    else:
        x = -x
    return x


@rolled()
def breaks_past_its_else(x):
    found = None
    for i in itertools.count(3):
        x = x + 1
        if x.min() > 20:
            found = i
            break
    else:
        return None
    return x, found


@rolled()
def sets_a_flag(x):
    has_settled = False
    while not has_settled:
        x = x / 2
        if abs(x).max() < 1e-3:
            has_settled = True
    return x, has_settled


@rolled()
def returns_early_or_late(x):
    for i in range(200):
        x = x * 0.9
        if abs(x).max() < 0.1:
            return x * 2, i, "early"
    return x, -1, "late"


@rolled(Pair(X, Y))
def carries_a_tuple_through_a_helper(state):
    def step(s, dt):
        v = s.v - dt * np.sin(s.x)
        return Pair(s.x + dt * v, v)

    for _ in range(40):
        state = step(state, 0.1)
    return state


@rolled([X, Y])
def carries_a_list(parameters):
    for t in range(1, 40):
        parameters = [p - 0.1 * np.tanh(p) / (1 - 0.9**t) for p in parameters]
    return parameters


@rolled(types.SimpleNamespace(u=X, v=Y, t=0.0, steps=0), {"last": X})
def carries_attributes_and_items(state, log):
    for _ in range(40):
        state.u += 0.1 * state.v
        state.v = state.v - 0.1 * state.u
        state.t += 0.5
        state.steps += 1
        log["last"] = state.v * 2


@rolled()
def carries_the_items_of_its_own_dict(x):
    state = {"x": x, "sum": np.zeros_like(x)}
    for _ in range(70):
        state["x"] = np.sin(state["x"])
        state["sum"] += state["x"]
    return state


@rolled()
def keeps_the_best(x):
    best, least = x, np.float32(0.5)
    for _ in range(50):
        x = np.roll(x, 1) * 0.98
        if abs(x[0]) < least:
            best, least = x.copy(), abs(x[0])
    return best, least


@rolled()
def writes_and_then_replaces(x):
    for _ in range(70):
        x[0] = 1
        x = np.roll(x, 1) * 0.9
    return x


@rolled()
def appends_to_lists(x):
    states, sums = [x], []
    for _ in range(50):
        x = np.sin(x)
        states.append(x)
        sums.append(x.sum())
    x += 1  # The list has this array too.
    return np.stack(states, 1), np.array(sums)


@rolled()
def nests(x):
    for i in range(20):
        for j in range(i):
            x = x * 0.9 + j
        while x.max() > 1:
            x = x / 2
    return x


@rolled(floats(8, dtype=np.float64))
def calls_numpy_between_kernels(x):
    for t in range(30):
        x = np.sort(np.fft.ifft(np.fft.fft(x) * 0.9).real + np.roll(x, t) * 0.05)
    return x


@rolled(X, np.arange(40) % 6)
def indexes_with_data(x, picks):
    total = np.zeros(6, np.float32)
    for pick in picks:
        total[pick] += x[pick - 1]
        total *= 0.9
    return total


@rolled()
def converts_to_pythons_float(x):
    for _ in range(100):
        x = x / 2
        if math.sqrt(float((x * x).sum())) < 1e-3:
            break
    return x


@rolled()
def asks_numpy_for_pythons_numbers(x):
    for _ in range(100):
        new = np.cos(x)
        if np.allclose(new, x, atol=1e-3) or new.argmax().item() + np.count_nonzero(new) > 20:
            break
        x = new
    return x


@rolled(TABLE, 4)
def takes_batches(table, size):
    w = np.ones(6, np.float32)
    for start in range(0, len(table), size):
        batch = table[start : start + size]
        w -= 0.01 * (batch @ w) @ batch
    return w


@rolled(TABLE, floats(50, 12))
def writes_through_windows(table, out):
    for k in range(10):
        window = out[k * 4 : (k + 1) * 4 + 2, None, k // 2 : k // 2 + 6]
        window[..., 1:] += table[k, 1:]
        out[..., k : k + 1] = out[..., k + 1 : k + 2] * 0.5
        table[k + 1 : k + 7] = table[k : k + 6] + window[:, 0]


@rolled(TABLE)
def clears_windows_around_peaks(table):
    x = table.ravel().copy()
    for _ in range(12):
        peak = x[3:-3].argmax() + 3
        x[peak - 3 : peak + 4] = -1
    return x


@rolled(TABLE, level="rerun")
def has_windows_past_both_ends(table):
    total = np.zeros(6, np.float32)
    for start in range(-4, len(table), 3):
        total += table[start : start + 3].sum(0)
    return total


@rolled(X, Y)
def has_clamped_and_negative_slices(u, v):
    for i in range(40):
        u[-1000:1000] += 1
        v[-3:] = u[:-3] * 0.5 + v[3:99] * 0.25
        v[4:2] = i
        u[::-1] -= v * 0.1


@rolled(X, Y)
def keeps_a_view_from_before_it(u, v):
    head = u[:4]
    for _ in range(40):
        u *= 0.9
        u += v
        v[:4] -= head * 0.1
    return head


@rolled()
def returns_and_stacks_long_lists(x):
    states, losses, signs = [x], [], []
    for _ in range(100):
        x = np.cos(x) * 0.9
        states.append(x)
        losses.append(x.sum())
        signs.append(x[0] > 0.5)
    return np.stack(states), losses, signs, losses[-1] * 2, len(losses)


@rolled()
def appends_pythons_numbers(x):
    losses, steps = [], []
    for step in range(80):
        x = -np.roll(x, 1)
        losses.append(x[0].item())
        steps.append(step + int(x.argmax()))
    return losses, steps, losses[0] / 2


@rolled(level="rerun")
def appends_until_it_settles(x):
    norms = []
    while (norm := abs(x).max()) > 1e-3:
        norms.append(norm)
        x = x / 2
    return norms


@rolled(level="rerun")
def appends_on_some_trips(x):
    frames = []
    for t in range(90):
        x = np.cos(x)
        if t % 40 == 39:
            frames.append(x.copy())
    return frames


@rolled(level="rerun")
def outgrows_64_bits(x):
    n = 1
    for _ in range(60):
        n *= 3
        x = x * 0.5 + n % 7
    return x, n


@rolled(X.astype(np.complex64), Y.astype(np.float64))
def turns_by_pythons_complex_numbers(psi, energies):
    z, phases = 1 + 0j, []
    for k in range(60):
        z = z * cmath.exp(2j * math.pi * k / 60) - complex(0, abs(z) / 64).imag / 8
        psi = psi * (0.5j * energies[k % 6] + z) / 2 + np.roll(psi, 1)
        psi /= abs(psi).max()
        phases.append(-z)
    return psi, type(z), z.real, type(phases[-1]), np.array(phases)


@rolled(level="rerun")
def updates_what_a_mask_has_selected(x):
    selected = x[x > 0]
    for _ in range(60):
        selected += x.max()
        if x.min() < -9:
            break
    return selected


# These carry a Python number and compute floats from it, and so are traced trip by trip on a device without float64.
NEED_FLOAT64 = (
    "counts_with_pythons_numbers",
    "carries_attributes_and_items",
    "converts_to_pythons_float",
    "appends_pythons_numbers",
    "turns_by_pythons_complex_numbers",
    "outgrows_64_bits",
)
HAVE_FLOAT64 = ("calls_numpy_between_kernels", "counts_with_pythons_numbers", "turns_by_pythons_complex_numbers")
QUICK = ("stencil_in_place", "breaks_on_a_tolerance", "swaps_buffers")
QUICK_ON_THE_CPU = (
    "starts_with_a_number",
    "indexes_with_data",
    "continues_and_has_an_else",
    "carries_attributes_and_items",
    "calls_numpy_between_kernels",
    "takes_batches",
    "returns_and_stacks_long_lists",
    "turns_by_pythons_complex_numbers",
    "updates_what_a_mask_has_selected",
    "outgrows_64_bits",
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[pytest.mark.sweep_on("gpu", "kompute")] * (name not in QUICK)
            + [pytest.mark.sweep] * (name not in QUICK + QUICK_ON_THE_CPU)
            + [pytest.mark.float64] * (name in HAVE_FLOAT64),
        )
        for name in ROLLED
    ],
)
def test_a_rolled_loop_does_what_python_does(engine, name):
    function, arguments, level = ROLLED[name]
    can_roll = engine._backend.has_float64 or name not in NEED_FLOAT64
    if not can_roll:
        level = "rerun" if name in ("converts_to_pythons_float", "appends_pythons_numbers") else "replay"
    jitted = assert_agrees(function, *arguments, level=level, engine=engine)
    assert is_rolled(jitted, *arguments) == can_roll


@pytest.mark.parametrize("steps", [0, -2, 1, 2, 3, 20])
def test_a_new_number_of_trips_replays(steps):
    def advance(x, steps):
        for i in range(steps):
            x = x * 0.5 + i
        return x

    engine = CpuEngine()
    jitted = exprc.jit(advance, engine=engine, fullgraph=True)
    jitted(X, 500), jitted(X, 600)
    compiles = engine.stats().compiles
    result = call_at("replay", jitted, X, steps) if steps > 0 else jitted(X, steps)
    assert_alike(result, advance(X, steps))
    assert (result is X) == (steps <= 0)
    assert engine.stats().compiles == compiles or steps <= 0


def swaps_in_a_range(u, new, stop):
    for i in range(5, stop):
        new[1:] = u[:-1] * 0.5 + i
        u, new = new, u
    u[0] += 1


def swaps_in_an_inner_range(u, new, stop):
    for k in range(stop):
        swaps_in_a_range(u, new, k)


@pytest.mark.parametrize("function", [swaps_in_a_range, pytest.param(swaps_in_an_inner_range, marks=pytest.mark.sweep)])
def test_a_range_that_stops_below_its_start_swaps_nothing(function):
    jitted = exprc.jit(function)
    for stop in (30, 41, 0, 2, -3, 5, 6):
        ours, theirs = (X.copy(), Y.copy()), (X.copy(), Y.copy())
        jitted(*ours, stop), function(*theirs, stop)
        assert_alike(ours, theirs)


def test_a_while_without_trips_leaves_the_very_objects():
    def shrink(x):
        before = x
        while x.max() > 100:
            before, x = x, x / 2
        return x, before

    jitted = exprc.jit(shrink)
    for scale in (1, 150 / X.max(), 1000, 1):
        x = X * scale
        found, expected = jitted(x), shrink(x)
        assert_alike(found, expected)
        assert [each is x for each in found] == [each is x for each in expected]


def test_a_carry_keeps_its_memory_order():
    def halve(x):
        for _ in range(70):
            x = x * 0.5 + 1
        return x

    assert exprc.jit(halve)(np.asfortranarray(TABLE)).strides == halve(np.asfortranarray(TABLE)).strides


def test_a_short_loop_unrolls_and_fuses():
    def short(x):
        for _ in range(5):
            x = x * x + 1
        return x

    assert [kernel.runs for kernel in exprc.jit(short).explain(X).kernels] == [""]


def test_a_million_trips_take_the_memory_and_the_kernels_of_a_hundred():
    seen = []
    for steps in (100, 1_000_000):
        engine = CpuEngine()
        exprc.jit(stencil_in_place, engine=engine)(floats(4, 4), 0.2, steps)
        seen.append((engine.pool_stats().peak_bytes, engine.stats().launches - 2 * steps))
    assert seen[0] == seen[1]


def test_tensors_stay_on_their_engine(engine):
    function, (a, b), _ = ROLLED["breaks_on_a_tolerance"]
    jitted, tensors = exprc.jit(function), (engine.from_matrix(a), engine.from_matrix(b))
    jitted(*tensors)
    result = call_at("replay", jitted, *tensors)
    assert result.engine is engine
    assert_alike(np.asarray(result), function(a, b))
