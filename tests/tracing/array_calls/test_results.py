"""Results are NumPy's: its scalars, its views and its memory order. Arguments may overlap."""

import dataclasses

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees, assert_alike, assert_twins_agree, call_at, floats, whole

X = floats(4, 6)


@pytest.fixture(params=["replay", "rerun"])
def results(request, engine):
    """Gives the results of a function's first call and of a later one, at each level that runs kernels."""

    def call(function, x):
        def rerun(x):
            result = function(x)
            float(x.sum())
            return result

        jitted = jit(function if request.param == "replay" else rerun, engine=engine)
        return jitted(x), call_at(request.param, jitted, x)

    return call


def test_a_scalar_where_numpy_gives_one(results):
    def scalars(x):
        zero_dimensional = x[0, 0, ...]
        return x.sum(), x[1, 2], x.argmax(), (x > 0).any(), x[0] @ x[1], zero_dimensional + 1, x.size

    def arrays(x):
        return x[0, 0, ...], np.asarray(x.sum()), np.where(x[0, 0] > 0, x[0, 1], 2), x[:1, :1].reshape(())

    for function in (scalars, arrays):
        for result in results(function, X):
            assert_alike(result, function(X))


def test_a_view_where_numpy_gives_one(results):
    def views(x):
        return x[1:, ::2], x.T, x.reshape(8, 3), x[2], x[::-1], x.ravel(), np.broadcast_to(x[0], (2, 6)), x.diagonal()

    for result in results(views, X):
        for actual, expected in zip(result, views(X), strict=True):
            assert actual.__array_interface__ == expected.__array_interface__


def test_a_copy_where_numpy_gives_one(results):
    def copies(x):
        return x.copy(), +x, x * 1, x.T.reshape(-1), x[[0, 1]], x.astype(np.float32), x.flatten(), np.array(x)

    for result in results(copies, X):
        assert_alike(result, copies(X))
        for number, array in enumerate(result):
            assert not any(np.shares_memory(array, other) for other in (X, *result[:number]))


def test_results_share_memory_with_each_other_as_in_numpy(results):
    def related(x):
        y = x * 2
        return y, y, y[1], y.T, x * 2, np.asarray(x)

    for y, same, row, transposed, twin, argument in results(related, X):
        y[1, 0] = 99
        assert same is y and row[0] == transposed[0, 1] == 99 != twin[1, 0] and argument is X


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), floats(2, 3, 4).transpose(1, 2, 0)], ids=["C", "F", "mixed"])
def test_the_memory_order_is_numpys(results, x):
    def ordered(x):
        return x * 2, x.T + 1, x.copy(), np.copy(x), np.zeros_like(x), x.astype(np.int32), x.cumsum(0), x - x.sum(0)

    for result in results(ordered, x):
        assert [array.strides for array in result] == [array.strides for array in ordered(x)]


@pytest.mark.parametrize("order", "CF")
def test_a_reshape_that_copies_has_the_order_that_was_asked_for(results, order):
    def reshaped(x):
        return x.reshape(4, -1), np.reshape(x, (-1, 4)), x.reshape(4, -1, order="F"), np.reshape(x, (-1, 4), order="F")

    x = np.array(floats(5, 8), order=order)
    for result in results(reshaped, x):
        assert [array.strides for array in result] == [array.strides for array in reshaped(x)]


def test_a_scalar_that_is_reshaped_to_no_axes_stays_a_scalar(results):
    def reshaped(x):
        return x.sum().reshape(()), np.reshape(x.sum(), ()), x[:1, :1].reshape(()), x.sum().reshape(1)

    for result in results(reshaped, X):
        assert_alike(result, reshaped(X))


@dataclasses.dataclass
class Summary:
    mean: np.ndarray
    peak: np.float32
    name: str = "summary"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, names: Summary(x.mean(0), x.max()),
        lambda x, names: {x.ndim, "a"},
        lambda x, names: (names, x + 1, slice(1, len(x)), range(3), len),
    ],
)
def test_arguments_and_results_may_be_any_object(engine, function):
    assert_agrees(function, X, {"a", "b"}, level="replay", engine=engine)


def test_a_returned_closure_or_generator_holds_real_arrays(engine):
    def later(x):
        y = x * 2
        return (lambda: y), (row + 1 for row in y)

    jitted = jit(later, engine=engine)
    for closure, rows in (jitted(X), call_at("rerun", jitted, X)):
        assert_alike((closure(), list(rows)), (X * 2, list(X * 2 + 1)))


def write_then_read(a, b):
    a += 1
    return b * 2


def write_both(a, b):
    a[:2] = b[:2] * 2
    b[1:] -= a[:-1]
    return a + b


OVERLAPS = {
    "same": lambda x: (x, x),
    "equal views": lambda x: (x[:], x[:]),
    "shifted": lambda x: (x[1:], x[:-1]),
    "reversed": lambda x: (x, x[::-1]),
    "transposed": lambda x: (x, x.T),
    "interleaved": lambda x: (x[::2], x[1::2]),
}


@pytest.mark.parametrize("function", [write_then_read, write_both])
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_arguments_may_overlap(engine, function, overlap):
    level = "replay" if overlap in ("same", "interleaved") else "rerun"
    assert_twins_agree(lambda: (function, *OVERLAPS[overlap](whole(4, 4))), level=level, engine=engine)


@pytest.mark.parametrize("function", [write_then_read, write_both])
def test_one_function_meets_every_overlap_in_turn(engine, function):
    jitted, ours, theirs = jit(function, engine=engine), whole(8, 4), whole(8, 4)
    apart, shifted = (lambda x: (x[:4], x[4:])), (lambda x: (x[1:5], x[:4]))
    for cut in (apart, shifted, apart, lambda x: (x[:4],) * 2, lambda x: (x[:4], x[2:6]), shifted):
        assert_alike((jitted(*cut(ours)), ours), (function(*cut(theirs)), theirs))
    call_at("replay", jitted, *apart(ours))


def test_an_argument_may_be_a_captured_array(engine):
    def run(wrap):
        total, other = whole(4), whole(4, seed=1)

        @wrap
        def add(x):
            total[...] += 1
            return x * 2

        return [add(x) for x in (other, other, total, total, total[::-1], total[:], other)], total

    assert_alike(run(jit(engine=engine)), run(lambda function: function))


@pytest.mark.parametrize(
    "function",
    [lambda x: (x * 2).astype(">i2"), np.copy, lambda x: x[1:], lambda x: np.ones(3, ">f4"), lambda x: x + 1],
)
@pytest.mark.parametrize("dtype", ["<i2", ">i2"])
def test_a_result_has_numpys_byte_order(function, dtype):
    x = np.arange(3, dtype=dtype)
    assert_agrees(lambda x: function(x), x, level="replay")
    assert jit(function)(x).tobytes() == function(x).tobytes()


def test_a_record_is_a_view_of_its_array():
    def move(particles):
        for particle in particles:
            particle["place"] += particle["speed"]

    assert_agrees(move, np.ones(3, [("place", "f8"), ("speed", "f8")]), level="rerun")


def test_a_run_time_half_is_a_square_root():
    x, root = np.array([-np.inf, -0.0, 4]), jit(lambda x, exponent: x**exponent)
    with np.errstate(all="ignore"):
        for exponent in (0.25, 0.5, 0.5, 0.75):
            np.testing.assert_allclose(root(x, exponent), x**exponent)


@pytest.mark.parametrize("length", [20, 300])
def test_a_large_temporary_gives_the_result_its_order(length):
    def function(x):
        kept = np.ones(x.shape, order="F")
        return np.ones(x.shape, order="F") + x, x * (kept * 2), x - kept * 2, kept + x, kept

    x = floats(length, length, dtype=np.float64)
    for ours, theirs in zip(jit(function)(x), function(x), strict=True):
        assert_alike((ours, ours.strides), (theirs, theirs.strides))


def test_a_property_or_a_choice_may_give_a_temporary():
    class Holder:
        @property
        def doubled(self):
            return self.kept * 2

    def function(x, holder):
        holder.kept = np.ones(x.shape, order="F")
        return x + holder.doubled, x + holder.kept, x + (holder.kept * 3 if x.ndim else x), holder.kept

    x = floats(300, 300, dtype=np.float64)
    for ours, theirs in zip(jit(function)(x, Holder()), function(x, Holder()), strict=True):
        assert_alike((ours, ours.strides), (theirs, theirs.strides))


def test_a_tuple_argument_comes_back_as_itself():
    pair = (np.ones(2), 3.0)
    assert jit(lambda pair: (pair, pair[0] * pair[1]))(pair)[0] is pair
