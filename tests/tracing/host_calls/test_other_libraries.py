"""Arrays of other libraries, pickling, and threadpoolctl."""

import multiprocessing
import pickle
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from exprc import CpuEngine, jit
from tests.helpers import assert_close, assert_same, call_at, floats, run_python


@jit
def doubled(x, factor=2):
    return x * factor


@jit
def add_into(x, out):
    out += x


class Exporter:
    """Speaks DLPack and nothing else. `make test-torch` has PyTorch and JAX themselves."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_dlpack_goes_in_without_a_copy_and_is_read_on_every_call():
    x, out = Exporter(np.ones(4)), Exporter(np.zeros(4))
    add_into(x, out)
    x.array[0] = 5
    add_into(x, out)
    assert out.array.tolist() == [6, 2, 2, 2] and np.shares_memory(jit(lambda x: x)(x), x.array)


def test_mapped_files_and_shared_memory_are_read_and_written_in_place(tmp_path):
    memory, mapped = SharedMemory(create=True, size=32), np.memmap(tmp_path / "data", np.float64, "w+", shape=4)
    try:
        shared = np.ndarray(4, np.float64, memory.buf)
        shared[:] = range(4)
        add_into(shared, mapped), add_into(mapped, shared), mapped.flush()
        assert np.fromfile(tmp_path / "data").tolist() == [0, 1, 2, 3] and memory.buf.cast("d")[3] == 6
        assert np.shares_memory(CpuEngine()._backend.adopt(mapped), mapped)
    finally:
        memory.unlink()


def test_pandas_and_xarray_give_their_values():
    frame = pd.DataFrame(floats(3, 2), columns=["x", "y"])
    assert_same(doubled(frame), floats(3, 2) * 2)
    assert_same(doubled(frame.x, frame.y), floats(3, 2).prod(1))
    assert_same(doubled(frame, frame.max()), floats(3, 2) * floats(3, 2).max(0))
    labelled = xr.DataArray(floats(3, 2), {"time": [1, 2, 3]}, ("time", "place"))
    assert_same(doubled(labelled), floats(3, 2) * 2)
    for given, how in ((labelled, "forbidden"), (labelled.chunk(1), "allowed"), (labelled.chunk(1), "parallelized")):
        xr.testing.assert_equal(xr.apply_ufunc(doubled, given, dask=how), labelled * 2)
    add_into(1.0, frame)
    assert_same(frame, floats(3, 2) + 1)


def test_labels_are_matched_as_their_library_does():
    series, square = pd.Series([1.0, 2]), xr.DataArray(floats(2, 2), {"x": [1, 2]}, ("x", "y"))
    for pair in (
        (series, series[::-1]),
        (pd.DataFrame(np.eye(2), columns=[1, 0]), series),
        (square, square.T),
        (square, square[::-1]),
        (square, square[:, 0]),
        (square[0], square[:, 0]),
    ):
        for result in (doubled(*pair), call_at("rerun", doubled, *pair)):
            assert type(result) is np.ndarray
            assert_same(result, pair[0] * pair[1])


GAPS = np.float32([[1, 8], [np.nan, 2], [4, 3], [9, 5]])
LABELLED = {
    "Series": lambda: pd.Series(GAPS[:, 0], [3, 2, 1, 0]),
    "DataFrame": lambda: pd.DataFrame(GAPS, columns=["x", "y"]),
    "DataArray": lambda: xr.DataArray(GAPS, dims=("time", "place")),
}


@pytest.mark.parametrize("kind", LABELLED)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).std(),
        lambda x: x - x.mean(),
        lambda x: np.sum(x + 1),
        lambda x: (x * 2).cumsum(),
        lambda x: (x * 2).fillna(0) + 1,
        lambda x: (x * 2)[1:] - x[:-1],
    ],
)
def test_what_means_something_else_in_numpy_keeps_its_librarys_meaning(engine, kind, function):
    jitted, x = jit(function, engine=engine), LABELLED[kind]()
    for result in (jitted(x), call_at("rerun", jitted, x)):
        assert isinstance(result, np.ndarray | np.generic)
        assert_close(result, function(x))


@pytest.mark.parametrize("kind", LABELLED)
def test_what_means_the_same_in_numpy_is_fused(engine, kind):
    jitted, x = jit(lambda x: np.tanh(x * 2) + x, engine=engine), LABELLED[kind]()
    jitted(x)
    assert_close(call_at("replay", jitted, x), np.tanh(x * 2) + x)
    assert len(jitted.explain(x).kernels) == 1


@pytest.mark.parametrize("kind", [pd.Series, xr.DataArray, lambda x: pd.DataFrame({"w": x, "name": list("abc")})])
def test_a_captured_table_or_series_is_read_on_every_call(kind):
    weights = kind(np.array([1.0, 2, 3]))

    def column():
        return weights["w"] if isinstance(weights, pd.DataFrame) else weights

    def function(x):
        return x * column() / float(column().sum())

    compiled = jit(function)
    assert type(compiled(np.ones(3))) is type(function(np.ones(3)))
    assert_same(call_at("rerun", compiled, np.ones(3)), [1 / 6, 2 / 6, 3 / 6])
    weights.loc[(0, "w") if isinstance(weights, pd.DataFrame) else 0] = 5
    assert_same(compiled(np.ones(3)), [0.5, 0.2, 0.3])


@pytest.mark.parametrize(
    ("labelled", "expected"),
    [
        (pd.DataFrame({"id": [2**60 + 1, 3], "price": [0.5, 1.5]}), np.array([[2**60 + 1, 0.5], [3, 1.5]], object)),
        (pd.DataFrame({"a": np.uint64([2**63 + 1]), "b": [-1]}), np.array([[2**63 + 1, -1]], object)),
        (pd.Series([-(2**60) - 1, None], dtype="Int64"), np.array([-(2**60) - 1, pd.NA], object)),
        (pd.DataFrame({"id": [2**60, 3], "price": [0.5, 1e300]}), np.array([[2.0**60, 0.5], [3, 1e300]])),
    ],
)
def test_a_result_keeps_every_digit_of_its_integers(labelled, expected):
    result = jit(lambda x: x * 1)(labelled)
    assert result.dtype == expected.dtype and result.tolist() == expected.tolist()


def test_a_series_may_be_the_left_operand():
    series = pd.Series([1.0, 2])
    assert jit(lambda x: series - x)(np.ones(2)).tolist() == [0, 1]


class WithUnit(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = "m"


class Duck:
    def __array__(self, *args, **kwargs):
        return np.ones(2)

    def __mul__(self, factor):
        return "quack" * factor

    __array_ufunc__ = None


@pytest.mark.parametrize("array", [np.ma.array([1.0], mask=[True]), np.ones(2).view(WithUnit), Duck()], ids=type)
def test_an_array_of_another_kind_keeps_its_meaning(array):
    doubled(np.ones(len(np.asarray(array))))
    for result in (doubled(array), call_at("replay" if type(array) is Duck else "rerun", doubled, array)):
        assert repr(result) == repr(array * 2) and getattr(result, "unit", None) == getattr(array, "unit", None)


def test_a_jitted_function_pickles():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    copy = pickle.loads(pickle.dumps(jit(np.sinh, engine=CpuEngine(1, "x86-64-v2"))))
    assert_close(copy(floats(3)), np.sinh(floats(3)))
    assert repr(copy._engine) == "CpuEngine(threads=1, target='x86-64-v2')"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_a_scripts_own_function_goes_to_a_pool(tmp_path, method):
    (script := tmp_path / "script.py").write_text(
        "import multiprocessing, numpy as np, exprc\n"
        "@exprc.jit\n"
        "def total(x): return x.sum()\n"
        "if __name__ == '__main__':\n"
        f"    with multiprocessing.get_context({method!r}).Pool(1) as pool:\n"
        "        print(*pool.map(total, [np.arange(3), np.arange(5)]))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True, timeout=120) == "3 10\n"


def test_threadpoolctl_limits_the_threads():
    done = run_python(
        """
        import numpy as np, exprc, threadpoolctl
        from tests.systems import thread_count
        function, x = exprc.jit(np.exp), np.ones(1 << 22, np.float32)
        before = thread_count()
        for limit in (1, 2, None):
            with threadpoolctl.threadpool_limits(limit, "exprc"):
                function(x)
                (ours,) = [x for x in threadpoolctl.threadpool_info() if x["user_api"] == "exprc"]
                print(ours["num_threads"], thread_count() - before + 1)
        """,
        EXPRC_NUM_THREADS="4",
    )
    assert done.stdout.split() == [*"112244"]
