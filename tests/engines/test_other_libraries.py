"""Arrays of other libraries, pickling, and threadpoolctl."""

import multiprocessing
import pickle
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from exprc import CpuEngine, DTypeError, ExprcError, ShapeError, jit
from tests.helpers import assert_close, assert_same, floats, refused, run_python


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
    with refused(ExprcError, "read-only-output"):
        add_into(1.0, frame)


def test_labels_that_would_be_matched_otherwise_are_refused():
    series, square = pd.Series([1.0, 2]), xr.DataArray(floats(2, 2), {"x": [1, 2]}, ("x", "y"))
    for pair in (
        (series, series[::-1]),
        (pd.DataFrame(np.eye(2), columns=[1, 0]), series),
        (square, square.T),
        (square, square[::-1]),
        (square, square[:, 0]),
        (square[0], square[:, 0]),
    ):
        with refused(ShapeError, "labels-differ"):
            doubled(*pair)


@pytest.mark.parametrize("kind", [pd.Series, xr.DataArray, lambda x: pd.DataFrame({"w": x, "name": list("abc")})])
def test_a_captured_table_or_series_is_watched(kind):
    weights, traces = kind(np.array([1.0, 2, 3])), set()

    def column():
        return weights["w"] if isinstance(weights, pd.DataFrame) else weights

    def function(x):
        traces.add(object())
        return x * column() / float(column().sum())

    compiled = jit(function)
    compiled(np.ones(3)), traces.clear()
    assert compiled(np.ones(3)).tolist() == [1 / 6, 2 / 6, 3 / 6] and not traces
    weights.loc[(0, "w") if isinstance(weights, pd.DataFrame) else 0] = 5
    assert compiled(np.ones(3)).tolist() == [0.5, 0.2, 0.3]


def test_a_series_may_be_the_left_operand():
    series = pd.Series([1.0, 2])
    assert jit(lambda x: series - x)(np.ones(2)).tolist() == [0, 1]


class WithUnit(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = "m"


class Duck:
    def __array__(self, *args, **kwargs):
        return np.ones(2)

    __array_ufunc__ = None


@pytest.mark.parametrize("array", [np.ma.array([1.0], mask=[True]), np.ones(2).view(WithUnit), Duck()], ids=type)
def test_arrays_whose_meaning_would_be_lost_are_refused(array):
    doubled(np.ones(len(np.asarray(array))))
    with refused(DTypeError, "unsupported-array"):
        doubled(array)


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
    assert run_python(f"import os, sys; os.execv(sys.executable, [sys.executable, {str(script)!r}])").stdout == "3 10\n"


def test_threadpoolctl_limits_the_threads():
    done = run_python(
        """
        import os, numpy as np, exprc, threadpoolctl
        function, x = exprc.jit(np.exp), np.ones(1 << 22, np.float32)
        before = len(os.listdir("/proc/self/task"))
        for limit in (1, 2, None):
            with threadpoolctl.threadpool_limits(limit, "exprc"):
                function(x)
                (ours,) = [x for x in threadpoolctl.threadpool_info() if x["user_api"] == "exprc"]
                print(ours["num_threads"], len(os.listdir("/proc/self/task")) - before + 1)
        """,
        EXPRC_NUM_THREADS="4",
    )
    assert done.stdout.split() == [*"112244"]
