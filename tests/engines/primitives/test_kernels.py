import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import NDArray

import exprc
from exprc import CpuEngine, ExprcError, Out, Shader, Spec, Tensor, dsl, register_kernel
from exprc.codegen_spirv.limits.profiles import Limits
from exprc.engines.primitives import table
from exprc.precompile import catalogue
from tests.helpers import assert_equal, assert_same, refused, run_python, whole
from tests.stacks import new_gpu_engine

X, Y = whole(9, 31, seed=1), whole(9, 31, seed=2)
EXAMPLE = Path(__file__).parents[3] / "examples/abs_diff.py"


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(table, "_registered", dict(table._registered))


def test_a_dsl_kernel_runs_on_any_engine_and_compiles_once(engine):
    runpy.run_path(EXAMPLE)
    result = engine.call("abs_diff", engine.from_matrix(X), Y)
    compiles = engine.stats().compiles
    assert result.engine is engine
    assert_same(result, np.abs(X - Y))
    assert_same(engine.call("abs_diff", engine.from_matrix(X), b=Y, scale=0.5), np.abs(X - Y) / 2)
    assert engine.stats().compiles == compiles


def test_a_shader_keeps_its_order_inside_a_batch(gpu):
    runpy.run_path(EXAMPLE)
    with gpu.batch():
        doubled = dsl.compute(gpu, dsl.leaf(X) * 2)
        result = gpu.call("abs_diff", doubled, Y, 3, impl="glsl")
        gpu.scale_inplace(result, -1.0)
        gpu.zero(doubled)
    assert_equal(result, -3 * np.abs(2 * X - Y))
    assert gpu.call("abs_diff", X[:0], Y[:0], impl="glsl").shape == (0, 31)


def test_the_example_runs(vulkan):
    output = run_python(
        f"import runpy, sys; sys.argv.append('--gpu'); runpy.run_path({str(EXAMPLE)!r}, None, '__main__')"
    )
    assert output.stdout.count("matches NumPy") == 2


def test_outputs_are_written_in_place(engine):
    @register_kernel("fill")
    def fill(out: Out[dsl.Expr], x: dsl.Expr, times: int) -> None:
        out[...] = x * times

    @register_kernel("twice")
    def twice(engine: exprc.ComputeEngine, x: Out[Tensor]):
        engine.add_inplace(x, x)

    out = engine.create_tensor(9, 31)
    assert engine.call("fill", out, X, 3) is engine.call("twice", out) is None
    assert_equal(out, X * 6)
    (listed,) = [kernel for kernel in exprc.kernels() if kernel.name == "fill"]
    assert (listed.inputs, listed.outputs, listed.attributes) == (("x",), ("out",), ("times",))


def test_a_python_kernel_works_in_the_tensors_memory_and_cannot_spoil_an_input():
    @register_kernel("rank", dtypes=["float32"], arguments={"order": {"role": "output", "dtypes": np.int64}})
    def rank(x: NDArray[np.float32], order) -> np.ndarray:
        order[...] = np.argsort(x, kind="stable")
        assert not x.flags.writeable
        return x[::-1]

    engine = CpuEngine()
    x, order = engine.from_matrix(X), engine.create_tensor(9, 31, dtype=np.int64)
    flipped = engine.call("rank", x, order)
    engine.zero(x)
    assert_same(flipped, X[::-1])
    assert_same(order, np.argsort(X, kind="stable"))
    with refused(ValueError, "no-kernel", "on cpu, any layout, float32"):
        engine.call("rank", x, x)
    with refused(exprc.DeviceError, "wrong-engine"):
        CpuEngine().call("rank", x, order)


def test_the_most_specific_one_runs_and_a_duplicate_warns_and_wins(engine):
    def register(number, **options):
        def constant(x: Tensor):
            return number

        register_kernel("which", **options)(constant)

    register(1, impl="other")
    assert engine.call("which", X) == 1
    register(2)
    register(3, dtypes=["float16", "int8"])
    register(4, layout="row-major", dtypes="float32")
    register(5, backend="gpu" if engine.device() is exprc.Device.CPU else "cpu")
    assert [engine.call("which", x) for x in (X.T, X.astype("e"), X)] == [2, 3, 4]
    assert engine.call("which", X, impl="other") == 1
    with pytest.warns(UserWarning, match="which already has a kernel"):
        register(6, dtypes="float16")
    assert [engine.call("which", X.astype(dtype)) for dtype in "eb"] == [6, 3]
    register(7, backend=engine.device().value)
    assert engine.call("which", X) == 7


def test_built_in_primitives_resolve_through_it(engine):
    built_in = {kernel.name for kernel in exprc.kernels() if kernel.impl == "default"}
    assert built_in == set(catalogue.PRIMITIVES) - {"create_tensor", "from_matrix", "to_matrix", "set_index"}
    assert_equal(engine.call("matmul", X, Y, trans_b=True), X @ Y.T)

    @register_kernel("row_reduce_sum", dtypes="float32")
    def mine(a: dsl.Expr):
        return a.sum(1, keepdims=True) + 1

    assert_equal(engine.row_reduce_sum(X), X.sum(1, keepdims=True) + 1)
    assert_equal(engine.row_reduce_sum(X.astype("e")), X.sum(1, keepdims=True).astype("e"))


def test_blas_is_numpys_and_is_never_a_fallback(vulkan):
    engine = CpuEngine()
    assert_equal(engine.matmul(X, engine.from_matrix(Y), trans_a=True, impl="blas", dtype="e"), (X.T @ Y).astype("e"))
    assert engine.stats().launches == 0
    with refused(exprc.ShapeError, "bad-operand"):
        engine.matmul(X, Y, impl="blas")
    for where, a in ((vulkan, X), (engine, X.astype("i"))):
        with refused(ValueError, "no-kernel", "impl='blas' on cpu, any layout, float32/float64; impl='default'"):
            where.matmul(a, a.T, impl="blas")


def test_a_package_adds_kernels_by_entry_point(tmp_path):
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[exprc.kernels]\na = abs_diff\nb = not_there\n")
    program = (
        "import numpy as np, exprc; print(np.asarray(exprc.CpuEngine().call('abs_diff', np.ones(1), np.zeros(1))))"
    )
    done = run_python(program, PYTHONPATH=f"{tmp_path}{os.pathsep}{EXAMPLE.parent}")
    assert done.stdout == "[1.]\n" and "the kernels of not_there are left out" in done.stderr


@pytest.mark.parametrize("given", [lambda x: x, lambda x: x[:], lambda x: (x.reshape(X.shape), x)])
def test_a_kernel_may_return_a_buffer_that_it_keeps(given):
    scratch = np.empty_like(X)

    @register_kernel("negate")
    def negate(x: np.ndarray):
        return given(np.negative(x, out=scratch))

    first = CpuEngine().call("negate", X)
    CpuEngine().call("negate", Y)
    for tensor in first if isinstance(first, tuple) else [first]:
        assert_same(tensor, -X)


@pytest.mark.parametrize("given", [lambda x: x, lambda x: x.ravel()])
def test_a_kernels_new_array_is_not_copied(given):
    addresses = []

    @register_kernel("negate")
    def negate(x: np.ndarray):
        result = given(-x)
        addresses.append(result.ctypes.data)
        return result

    assert [np.asarray(CpuEngine().call("negate", X)).ctypes.data] == addresses


def test_bad_calls(engine):
    runpy.run_path(EXAMPLE)
    with refused(ValueError, "no-kernel", "There are abs_diff, accumulate"):
        engine.call("abs_dif", X, Y)
    with refused(TypeError, "bad-argument", r"abs_diff\(a, b, scale\): missing"):
        engine.call("abs_diff", X)
    with refused(TypeError, "not-an-array", "b must be an array"):
        engine.call("abs_diff", X, "Y")


def unannotated(x): ...
def mixed(x: Tensor, y: np.ndarray): ...
def on_arrays(x: np.ndarray): ...


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (unannotated, {}),
        (mixed, {}),
        (on_arrays, {"backend": "gpu"}),
        (on_arrays, {"layout": "tiled"}),
        (on_arrays, {"arguments": {"y": {}}}),
        (on_arrays, {"arguments": {"x": {"role": "result"}}}),
    ],
)
def test_a_bad_registration_changes_nothing(function, options):
    with refused(ValueError, "bad-kernel"):
        register_kernel("bad", **options)(function)
    assert "bad" not in table._registered


SETS_ONE = """#version 450
layout(local_size_x = 1) in;
layout(binding = %d) buffer X { float x[]; };
void main() { x[0] = 1.0; }
"""


@pytest.mark.parametrize(
    ("shader", "code"),
    [
        (Shader("#version 450\nnot GLSL", 1), "bad-kernel"),
        (Shader(SETS_ONE % 1, 1), "bad-kernel"),
        (Shader(SETS_ONE % 0, (1, 1, 1, 1)), "bad-kernel"),
        (Shader(SETS_ONE % 0, 70_000), "device-limit"),
        (Shader(SETS_ONE % 0, 1, (2**40,)), "bad-kernel"),
        (Shader(SETS_ONE % 0, 1, (1,) * 33), "bad-kernel"),
        (Shader(SETS_ONE % 0, 1, result=Spec(2**29 - 9, "f2")), "device-limit"),
    ],
)
def test_a_bad_shader_is_refused_and_nothing_is_written(shader, code):
    @register_kernel("set_one")
    def set_one(x: Out[Tensor]):
        return shader

    vulkan = new_gpu_engine(limits=Limits(bindings=8, page_bytes=2**27))
    x = vulkan.create_tensor(1)
    with refused(ExprcError, code):
        vulkan.call("set_one", x)
    assert vulkan.get_index(x, 0) == 0


def test_a_shader_needs_a_gpu_and_a_compiler(new_process):
    @register_kernel("set_one")
    def set_one(x: Tensor):
        return Shader(SETS_ONE % 1, 1, result=Spec(1))

    assert_equal(new_gpu_engine().call("set_one", X), np.ones(1, np.float32))
    with refused(exprc.DeviceError, "needs-gpu"):
        CpuEngine().call("set_one", X)
    with refused(exprc.RegistryMissError, "registry-miss", "hand-written"):
        new_gpu_engine(strict=True).call("set_one", X)
