"""An engine from another package, found by its entry point, gets every primitive and layer."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import exprc
from exprc import BoundsError, CpuEngine, Device, DeviceError, dsl, jit, nn
from exprc.precompile.catalogue import PRIMITIVES, WIDTH
from tests.helpers import assert_close, assert_equal, floats, refused, run_python, softmax, value, whole

EXAMPLE = Path(__file__).parents[3] / "examples" / "compressed_engine"


@pytest.fixture
def custom(tmp_path, monkeypatch):
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    installed = tmp_path / "compressed_engine-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: compressed-engine\nVersion: 1.0\n")
    lines = [line for group, each in points.items() for line in (f"[{group}]", *map(" = ".join, each.items()))]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    return exprc.open_engine("compressed")


def test_engines_open_by_name(custom):
    assert custom.device() is Device.OTHER and exprc.open_engine("cpu", threads=1).threads == 1
    with refused(DeviceError, "unknown-engine", "compressed, cpu, gpu"):
        exprc.open_engine("tpu")


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitives_leave_their_operands_as_the_cpu_does(custom, name):
    def outcome(engine):
        a, b = (engine.from_matrix(whole(WIDTH, WIDTH, seed=seed)) for seed in range(2))
        create = engine.create_tensor
        engine.create_tensor = lambda *shape, dtype, init=None: create(
            *shape, dtype=dtype, init=exprc.InitSpec.constant(1)
        )
        result = PRIMITIVES[name](engine, a, b)
        return [a, b, *(x for x in (result if isinstance(result, list) else [result]) if x is not None)]

    for actual, expected in zip(outcome(custom), outcome(CpuEngine()), strict=True):
        assert_equal(actual, np.asarray(expected))


def test_layers_jit_and_writes(custom):
    layer, x = nn.Linear(5, 3, engine=custom), floats(4, 5)
    weight, bias = map(np.asarray, layer.state_dict().values())
    assert_close(value(custom, layer(x)), x @ weight.T + bias)

    @jit
    def step(x, rate):
        x[1:] -= rate
        return softmax(x @ x.T) @ x, x.cumsum(0).astype(np.float16)

    tensor = custom.from_matrix(x)
    for rate in (0.5, 0.25):
        results = step(tensor, rate)
        x[1:] -= rate
        assert_close(results[0], softmax(x @ x.T) @ x)
        assert_equal(results[1], x.cumsum(0).astype(np.float16))
    assert_equal(tensor, x)
    with refused(BoundsError, "index-out-of-range"):
        dsl.compute(custom, dsl.leaf(x)[np.array([4])])
    with refused(BoundsError, "index-out-of-range"):
        dsl.compute_into(custom, dsl.scatter(tensor, np.array([0, 4]), -x[:2]), tensor)
    assert_equal(tensor, x)


def test_the_example_runs():
    printed = run_python(
        f"import runpy; runpy.run_path({str(EXAMPLE / 'compressed_engine.py')!r}, run_name='__main__')"
    )
    assert printed.stdout.count("[") == 4
