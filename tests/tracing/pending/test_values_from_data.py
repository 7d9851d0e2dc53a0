"""A function may branch on its data, or take a shape from it."""

import math

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees, assert_alike, call_at, floats, python_runs

X = floats(4, 5)


def negate(x):
    x *= -1


def halved_until_small(x):
    steps = 0
    while abs(x).max() > 0.3:
        x, steps = x / 2, steps + 1
    return x, steps


def early_return(x):
    for row in x:
        if row.sum() > 0:
            return row * 2
    return None


def writes_on_one_side(x):
    if x[0, 0] > 0:
        x[1] += 1
    else:
        x[2] -= 1


def asserted(x):
    assert np.isfinite(x * 2).all()
    return x + 1


BRANCHES = [
    lambda x: x * 2 if x.sum() > 0 else x - 1,
    lambda x: (x.mean() > 0 and x + 1) is False or x[0, 0] > 0,
    lambda x: x * max(x[0, 0], x[1, 1]),
    lambda x: sorted((x * 2)[0]),
    writes_on_one_side,
    asserted,
]
NUMBERS = [
    lambda x: x / math.hypot(x[0, 0], 1),
    lambda x: ["low", "high"][int(x.sum() > 0)],
    lambda x: x.sum().item(),
]


def marked_where_positive(x):
    marks = np.zeros(x.size, np.float32)
    marks[np.flatnonzero(x > 0)] = 1
    return marks


SHAPES = [
    lambda x: x[x > 0] * 2,
    lambda x: len(x[x > 0]),
    lambda x: x[x[:, 0] > 0].T + 1,
    lambda x: len(np.unique(x > 0)),
    lambda x: x * np.flatnonzero(x > 0).size,
    lambda x: [*np.argwhere(x > 1) + 1],
    marked_where_positive,
    lambda x: x[: (x[0] > 0).sum()] * 2,
]


@pytest.mark.parametrize("function", [halved_until_small, early_return])
def test_a_loop_that_ends_on_the_data_replays(function):
    assert_agrees(function, X, level="replay", changes=[negate])


@pytest.mark.parametrize("function", BRANCHES)
def test_a_branch_follows_the_data(engine, function):
    jitted = jit(function, engine=engine)
    for x in (X, -X, np.roll(X, 1), X, -X):
        ours, theirs = x.copy(), x.copy()
        assert_alike((jitted(ours), ours), (function(theirs), theirs))
    call_at("replay", jitted, X.copy())


@pytest.mark.parametrize("function", NUMBERS)
def test_pythons_number_follows_the_data(engine, function):
    assert_agrees(function, X, level="rerun", engine=engine, changes=[negate])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.where(x * 2 > 1),
        lambda x: np.shape(np.argwhere(x > 0).T),
        lambda x: np.unique((x * 2).astype(np.int32), return_counts=True),
        lambda x: {"peaks": np.nonzero(x.ravel() > 0)[0][::2] + 1},
        lambda x: x - (x * 2)[np.nonzero(x > 0)].sum(),
        lambda x: np.bincount(np.nonzero(x > 0)[1]),
    ],
)
def test_a_shape_that_only_numpy_and_the_caller_see_replays(engine, function):
    jitted = assert_agrees(function, X, level="replay", engine=engine, changes=[negate, lambda x: x.fill(-1)])
    with python_runs() as runs:
        assert_alike(jitted(X + 0.5), function(X + 0.5))
    assert runs == []


def test_a_loop_over_indices_from_data_follows_their_number():
    def weighted(x):
        places, total = np.flatnonzero(x * 2 > 0), 0.0
        for place in places:
            total += x[place] * place
        for number in range(len(places)):
            total -= places[number]
        return total

    jitted = jit(weighted)
    for shift in (0, 0, 1, -1, -9):
        x = floats(3000, dtype=np.float64) + shift
        assert_alike(jitted(x), weighted(x))


def test_shapes_from_data_that_no_longer_match_raise_numpys_error():
    jitted = jit(lambda x, y: np.flatnonzero(x > 0) + np.flatnonzero(y > 0))
    jitted(np.ones(3), np.ones(3))
    with pytest.raises(ValueError, match="broadcast"):
        jitted(np.ones(3), np.arange(3.0))


def test_a_bincounts_length_follows_the_data(engine):
    changes = [negate, lambda x: x.fill(-1)]
    assert_agrees(lambda x: np.bincount((x > 0).sum(1)) + 1, X, level="replay", engine=engine, changes=changes)


@pytest.mark.parametrize("function", SHAPES)
def test_a_shape_follows_the_data(engine, function):
    assert_agrees(function, X, level="rerun", engine=engine, changes=[negate, lambda x: x.fill(-1)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].sum(),
        lambda x: x * 2 if x.ndim == 2 and len(x) > 3 and x.dtype == np.float32 else x,
        lambda x: np.where(x.sum() > 0, x, -x),
    ],
)
def test_what_needs_no_value_replays(engine, function):
    assert_agrees(function, X, level="replay", engine=engine, changes=[negate], host_steps=[])


def test_a_length_may_come_from_the_data(engine):
    def padding(x):
        return np.zeros((x > 0).sum(), np.float32) + x[0, 0]

    assert_agrees(padding, X, level="rerun", engine=engine, changes=[negate, lambda x: x.fill(-1), negate])


@pytest.mark.parametrize("convert", [float, complex, math.sqrt])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_a_tensor_of_one_element_converts_to_a_number(engine, convert, shape):
    captured, given = (engine.from_matrix(np.full(shape, number, np.float32)) for number in (4, 9))
    doubled = jit(lambda x: x + x)

    def numbers(tensor):
        return convert(captured), convert(tensor), convert(doubled(tensor))

    assert jit(numbers)(given) == numbers(given) == (convert(4), convert(9), convert(18))
