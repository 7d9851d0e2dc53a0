"""Random programs give what NumPy gives. `make stress` goes on far along the same seeds: STRESS_SCALE says how far."""

import math
import os

import numpy as np
import pytest

import exprc
from exprc import dsl
from tests.random_expressions import checks
from tests.random_expressions.complex_programs import ComplexProgram
from tests.random_expressions.guarded_engine import GuardedEngine
from tests.random_expressions.programs import MIXES, Program
from tests.random_expressions.smooth import SmoothProgram
from tests.stacks import STACKS, sweep, sweep_on_older_cpus

STRESS_SCALE = int(os.environ.get("STRESS_SCALE", 110))  # which makes over 100,000 runs with three CPU targets
scales = pytest.mark.parametrize(
    "scale", [0.15, pytest.param(0.4, marks=sweep), pytest.param(STRESS_SCALE, marks=pytest.mark.slow)]
)
PURE_MIXES = [mix for mix in MIXES if mix != "writes"]


def for_programs(count, mixes, check, salt="", refusal=None):
    """Smooth programs if there are no `mixes`. `salt` gives each test its own. The error `refusal` is no fault."""
    ran, refusal = [], "needs-float64" if "kompute" in salt else refusal
    for number in range(math.ceil(count)):
        seed = int(np.random.default_rng([number, *salt.encode()]).integers(2**32))
        kind = ComplexProgram if number % 6 == 2 else Program
        program = kind(seed, mixes[seed % len(mixes)], long=seed % 7 == 0) if mixes else SmoothProgram(seed)
        try:
            check(program)
            ran.append(seed)
        except Exception as error:
            if not (isinstance(error, exprc.ExprcError) and error.code == refusal):
                error.add_note(f"The seed is {seed}, and the program is:\n{program}")
                raise
    assert len(ran) > count / 3


@scales
def test_the_interpreter_agrees_with_numpy(scale):
    for_programs(200 * scale, PURE_MIXES, checks.check_interpreter)


@scales
def test_results_agree_with_numpy_and_stay_in_bounds(target_engine, target_name, scale):
    engine = target_engine if target_name in STACKS else GuardedEngine(target_name)
    for_programs(60 * scale, PURE_MIXES, lambda program: checks.check_compute(program, engine), target_name)


@sweep_on_older_cpus
@scales
def test_outputs_may_overlap_inputs(target_engine, target_name, scale):
    salt = f"into {target_name}"
    for_programs(50 * scale, PURE_MIXES, lambda program: checks.check_compute_into(program, target_engine), salt)


@scales
def test_writes_in_place_agree_with_numpy(target_engine, target_name, scale):
    for_programs(50 * scale, ["writes"], lambda program: checks.check_jit(program, target_engine), target_name)


@scales
def test_every_form_agrees_with_numpy_within_rounding(target_engine, target_name, scale):
    for_programs(12 * scale, None, lambda program: program.check_values(target_engine), target_name)


@sweep_on_older_cpus
@scales
def test_gradients_agree_with_finite_differences(target_engine, target_name, scale):
    for_programs(4 * scale, None, lambda program: program.check_gradient(target_engine), f"gradient {target_name}")


@scales
def test_rewrites_for_large_arrays_agree_with_numpy(engine, backend_name, monkeypatch, scale):
    for constant, value in (
        ("SMALLEST_TABLE", 8),
        ("TABLE_GROWTH", 1),
        ("LARGEST_STORED", 64),
        ("MAX_STRIPS", 3),
        ("STRIP_BYTES", 64),
    ):
        monkeypatch.setattr(f"exprc.passes.rewrites.pairwise_tables.{constant}", value)
    for constant, value in {"BLOCK": 2, "FEWEST_BLOCKS": 2, "SHORTEST_SEARCH": 1}.items():
        monkeypatch.setattr(f"exprc.passes.rewrites.argmax.{constant}", value)
    for constant in ("LARGE_JOIN", "SHORTEST_RUN"):
        monkeypatch.setattr(f"exprc.passes.rewrites.joins.{constant}", 1)
    monkeypatch.setattr("exprc.passes.driver.SMALLEST_REWRITTEN", 1)
    for_programs(30 * scale, PURE_MIXES, lambda program: checks.check_compute(program, engine), backend_name)


@pytest.mark.parametrize("scale", [1, pytest.param(STRESS_SCALE, marks=pytest.mark.slow)])
def test_products_cut_along_their_depth_agree_with_numpy(monkeypatch, scale):
    """Fewer programs would miss some variants of the small products."""
    for constant, value in {"DEEP": 2, "CHUNK_DEPTH": 1, "SMALLEST_TILED": 4, "SMALLEST_DEEP_TILED": 4}.items():
        monkeypatch.setattr(f"exprc.codegen_cpu.matmul.schedule.{constant}", value)
    engine = exprc.CpuEngine()
    for_programs(30 * scale, ["products"], lambda program: checks.check_compute_into(program, engine), "deep")
    for_programs(4 * scale, None, lambda program: program.check_gradient(engine), "deep")


def test_a_repeated_index_into_an_axis_of_length_one_reads_the_old_value(engine):
    def bump(x, rows):
        x[rows] = x + 1

    x = np.zeros((1, 5), np.float32)
    exprc.jit(bump, engine=engine)(x, np.zeros(3, np.int64))
    checks.assert_same(x, np.ones((1, 5), np.float32))


@pytest.mark.float64
def test_a_stored_product_may_join_an_elementwise_kernel(engine):
    a = np.arange(25.0).reshape(5, 5)
    product = dsl.leaf(a) @ a
    for actual, expected in zip(dsl.compute(engine, (product, product + 1)), (a @ a, a @ a + 1), strict=True):
        checks.assert_same(actual, expected)


@pytest.mark.float64
def test_the_base_of_a_scatter_is_written_before_the_scatter(engine):
    a = np.arange(6.0)
    base = dsl.leaf(a) * 2
    result = dsl.compute(engine, dsl.scatter(base, np.array([1]), 9.0) + a)
    checks.assert_same(result, np.array([0.0, 10, 6, 9, 12, 15]))
