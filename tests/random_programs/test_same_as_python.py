"""A jitted program has the results and the effects of plain Python. `make stress` tries 20,000 programs."""

import pytest

import exprc
from tests.random_programs.checks import Verdict, check_jit
from tests.random_programs.programs import generate
from tests.stacks import sweep

STRESS_SEEDS = range(1000, 21_000)
STRESS_BATCH = 250
MOST_SHOWN = 3


def check_seeds(seeds, engine, always, only_float32=False) -> list[Verdict]:
    verdicts = [check_jit(generate(seed, only_float32), engine, always) for seed in seeds]
    if failed := [verdict for verdict in verdicts if verdict.difference]:
        flags = " --always" * always + " --float32" * only_float32
        reports = [
            f"python -m tests.random_programs {x.program.seed} 1{flags}\n{x.difference}\n{x.program}\n{x.details}"
            for x in failed[:MOST_SHOWN]
        ]
        heading = f"These seeds differ from Python: {[verdict.program.seed for verdict in failed]}"
        pytest.fail("\n\n".join([heading, *reports]), pytrace=False)
    assert sum(verdict.cut_short for verdict in verdicts) <= 0.1 * len(verdicts)
    return verdicts


def assert_compiled(verdicts, always):
    """Plain Python agrees with itself, so a fair share of the programs must have reached the other levels."""
    levels = [verdict.level for verdict in verdicts]
    assert levels.count("replay") >= 0.1 * len(verdicts)
    if always:  # by default, small arrays are rightly not rerun
        assert levels.count("rerun") >= 0.1 * len(verdicts)
    assert sum(verdict.launched for verdict in verdicts) >= (0.6 if always else 0.3) * len(verdicts)


@pytest.mark.parametrize(("first", "always"), [(0, False), (50, True), pytest.param(100, True, marks=sweep)])
def test_programs_do_what_python_does(first, always):
    assert_compiled(check_seeds(range(first, first + 50), exprc.CpuEngine(), always), always)


def test_float32_programs_do_what_python_does_on_every_engine(engine):
    assert_compiled(check_seeds(range(200, 230), engine, always=True, only_float32=True), always=True)


@pytest.mark.slow
@pytest.mark.parametrize("first", STRESS_SEEDS[::STRESS_BATCH])
def test_many_programs_do_what_python_does(first):
    always = first // STRESS_BATCH % 5 < 2
    assert_compiled(check_seeds(range(first, first + STRESS_BATCH), exprc.CpuEngine(), always), always)
