"""Dask arrays whose chunks are not what they declare."""

import dask
import dask.array as da
import numpy as np
import pytest

from exprc import DTypeError, ShapeError, jit
from tests.helpers import assert_same, refused

WHOLE = np.arange(24, dtype=np.int32).reshape(6, 4)


def assigned(x):
    y = np.ones_like(x)
    y[1:] = x[:-1]
    return y


PATHS = {
    "elementwise": lambda x: x * 2,
    "reduction across chunks": lambda x: x.sum(0),
    "reduction within chunks": lambda x: x.sum(1),
    "product": lambda x: x.T @ x,
    "running sum": lambda x: x.cumsum(0),
    "whole axis": lambda x: x[[4, 0]],
    "other chunks": lambda x: x[:4] + x[2:],
    "reshape": lambda x: x.reshape(8, 3) + 1,
    "join": lambda x: np.concatenate([x, x]),
    "assignment": assigned,
    "nothing to do for integers": np.floor,
    "a slice of that": lambda x: np.floor(x)[1:],
}


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def declaring(dtype, change):
    return da.from_array(WHOLE, (3, 4)).map_blocks(change, meta=np.empty((0, 0), dtype))


@pytest.mark.parametrize("change", [lambda b: b / 2, lambda b: b / 2 if b[0, 0] else b], ids=["all", "the second"])
@pytest.mark.parametrize("path", PATHS)
def test_chunks_that_the_declared_dtype_cannot_hold_are_refused(path, change):
    result = jit(PATHS[path])(declaring(np.int32, change))
    with refused(DTypeError, "chunk-dtype", "declares int32 has a chunk of float64.*dtype='float64'"):
        result.compute()


@pytest.mark.parametrize(
    ("dtype", "change"),
    [("f4", lambda b: b / 3), ("i4", lambda b: b.astype("i8")), ("f8", lambda b: b + np.int64(2**60))],
)
def test_no_digit_and_no_range_is_given_up(dtype, change):
    with refused(DTypeError, "chunk-dtype"):
        jit(PATHS["elementwise"])(declaring(dtype, change)).compute()


@pytest.mark.parametrize(("declared", "true"), [("i4", "?"), ("i8", "i1"), ("f8", "f4"), ("f4", "u1")])
def test_chunks_that_are_narrower_than_declared_are_refused(declared, true):
    with refused(DTypeError, "chunk-dtype", f"declares {np.dtype(declared)} has a chunk of {np.dtype(true)}"):
        jit(PATHS["elementwise"])(declaring(declared, lambda b: b.astype(true))).compute()


def test_byte_order_and_the_dtype_of_an_empty_chunk_do_not_count():
    double = jit(PATHS["elementwise"])
    assert_same(double(declaring(np.int32, lambda b: b.astype(">i4"))).compute(), WHOLE * 2)
    assert_same(double(declaring(np.int32, lambda b: b if b[0, 0] else np.empty((0, 4)))).compute(), WHOLE[3:] * 2)


@pytest.mark.parametrize("function", [lambda x: x.mean(), lambda x: x.var(0), lambda x: x[[4, 0]], np.argmax, np.triu])
@pytest.mark.parametrize("change", [lambda b: b[:1], lambda b: np.tile(b, (2, 1))], ids=["shorter", "longer"])
def test_a_wrong_length_is_refused_where_it_is_relied_on(function, change):
    with refused(ShapeError, "chunk-shape", r"declares \(3, 4\).*compute_chunk_sizes"):
        jit(function)(declaring(np.int32, change)).compute()


def test_a_wrong_length_of_an_axis_in_one_piece_is_refused():
    with refused(ShapeError, "chunk-shape"):
        jit(lambda x: x.mean(1))(declaring(np.int32, lambda b: b[:, :2])).compute()


def test_a_wrong_length_that_nothing_relies_on_gives_dasks_result():
    assert_same(jit(lambda x: x * 2)(declaring(np.int32, lambda b: b[:2, :3])).compute(), WHOLE[[0, 1, 3, 4], :3] * 2)
    assert_same(jit(lambda x: x.max(1))(declaring(np.int32, lambda b: b[:2])).compute(), WHOLE[[0, 1, 3, 4]].max(1))


class WithUnits:
    """A container that is no ndarray, and that `np.asarray` would strip."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __array_ufunc__(self, *_, **__):
        return NotImplemented


@pytest.mark.parametrize("change", [lambda b: np.ma.masked_greater(b, 20), WithUnits])
def test_chunks_that_would_lose_their_meaning_are_refused(change):
    x = da.from_array(WHOLE, (3, 2)).map_blocks(change, meta=np.empty((0, 0), np.int32))
    for function in (lambda x: x * 2, lambda x: x.sum()):
        with refused(DTypeError, "unsupported-array", "a Dask array has a chunk that is a"):
            jit(function)(x).compute()


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_dasks_own_functions_declare_what_they_give(dtype):
    x, whole = da.from_array(WHOLE.astype(dtype), (3, 4)), WHOLE.astype(dtype)
    for function in (lambda x: x.sum(0), lambda x: x.cumsum(0), lambda x: np.concatenate([x, x > 2]), np.triu):
        assert_same(jit(PATHS["elementwise"])(function(x)).compute(), function(whole) * 2)
