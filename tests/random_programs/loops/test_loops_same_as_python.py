"""A jitted program with loops has the results and the effects of plain Python. `make stress` tries 20,000 of them."""

import pytest

import exprc
from tests.random_programs.checks import check_jit
from tests.random_programs.loops.programs import generate, is_over_arrays
from tests.stacks import sweep

STRESS_SEEDS = range(2000, 22_000)
STRESS_BATCH = 100


def check_seeds(seeds):
    engine = exprc.CpuEngine()
    verdicts = [check_jit(generate(seed), engine, always=seed % 5 < 2) for seed in seeds]
    if failed := [verdict for verdict in verdicts if verdict.difference]:
        first, seed = failed[0], failed[0].program.seed
        lines = [
            f"These seeds differ from Python: {[verdict.program.seed for verdict in failed]}",
            f"python -m tests.random_programs {seed} 1 --loops{' --always' * (seed % 5 < 2)}",
        ]
        pytest.fail("\n".join([*lines, first.difference, str(first.program), first.details]), pytrace=False)
    # Plain Python agrees with itself, so a fair share of the loops must have run as compiled code.
    on_elements = ["serial" in x.rolled for x in verdicts if not is_over_arrays(x.program.seed)]
    on_arrays = ["arrays" in x.rolled for x in verdicts if is_over_arrays(x.program.seed)]
    assert sum(on_elements) >= 0.6 * len(on_elements)
    assert sum(on_arrays) >= 0.1 * len(on_arrays)


@pytest.mark.parametrize("seeds", [range(1101, 1109), pytest.param(range(1109, 1169), marks=sweep)], ids=str)
def test_programs_with_loops_do_what_python_does(seeds):
    check_seeds(seeds)


@pytest.mark.slow
@pytest.mark.parametrize("first", STRESS_SEEDS[::STRESS_BATCH])
def test_many_programs_with_loops_do_what_python_does(first):
    check_seeds(range(first, first + STRESS_BATCH))
