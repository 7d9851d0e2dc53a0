"""The benchmark of loops finds wrong results, renews what a program writes to, and judges each bar."""

import sys

import numpy as np
import pytest

from bench import loops, ordinary
from bench.calls import agree, leaves
from bench.loops import subject, tables
from bench.loops.measuring import Result, agree_in_value, measure
from bench.loops.subject import Explained, Subject
from bench.options import parse_options
from bench.rebinding import rebound
from bench.rounds import Timings
from bench.timing import time_turn
from tests.stacks import sweep

PROGRAMS = """
import os

def double(x): return 2 * x
def reads(x, times=3): return times * double(x)
def writes(x): x += 1
def draws(rng): return rng.random()
def differs(x): x[0] = os.getpid()

vector = lambda rng: (rng.random(4),)
CASES = {f.__name__: (f, vector) for f in (reads, writes, differs)} | {"draws": (draws, lambda rng: (rng,))}
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "programs.py"
    path.write_text(PROGRAMS)
    return path


def result(name, forms=("map",), level="replay", first=0.5, **seconds):
    """exprc's warm call takes one second unless `seconds` says otherwise."""
    seconds = {"exprc": 1.0} | seconds
    timings = Timings({contender: [each] for contender, each in seconds.items()})
    first_seconds = {contender: each + first for contender, each in seconds.items()}
    return Result(name, timings, first_seconds, explained=Explained(level, forms, 0, "a reason"))


def test_there_are_twenty_programs_with_names_of_their_own():
    assert len(loops.cases("small").keys() - ordinary.cases("small").keys()) == 20


@pytest.mark.parametrize(("name", "writes"), [("reads", False), ("writes", True), ("draws", True)])
def test_a_checked_call_sees_a_change_to_an_argument(file, name, writes):
    assert subject.checked_call(Subject("numpy", name, file, 1, None), seed=0).writes is writes


def test_each_timed_call_of_a_program_that_writes_starts_from_the_same_values(file):
    call = subject.build(1, None, Subject("numpy", "writes", file, 1, None), writes=True)
    seen = []

    def watched(x):
        seen.append(x[0])
        call.function(x)

    time_turn(watched, call.arguments, call.renew)
    assert len(seen) > 1
    assert set(seen) == {np.random.default_rng(0).random()}


def test_a_peer_is_given_the_helpers_too_and_the_module_keeps_its_own(file):
    reads, _ = subject.programs_in(file)["reads"]
    plus_one = rebound(reads, {}, lambda function: lambda x: function(x) + 1)
    assert (plus_one(10), reads(10)) == (3 * (20 + 1) + 1, 60)


@pytest.mark.parametrize(
    ("actual", "expected", "is_right"),
    [(0.1, np.float32(0.1), True), (7, np.int32(7), True), (7.5, 7, False), (7 + 2**32, np.int32(7), False),
     (0.2, np.float64(0.1), False), ((1, 2), (1, 2, 3), False)],
)  # fmt: skip
def test_numba_may_differ_in_types_but_not_in_values(actual, expected, is_right):
    actual, expected = list(leaves(actual)), list(leaves(expected))
    assert agree_in_value(actual, expected) == is_right
    assert not agree(actual, expected)


def test_the_summary_holds_each_figure_against_its_bar():
    results = [
        result("nest", ("serial",), numpy=500, numba=0.9),
        result("mixed", ("serial", "map"), numpy=4, numba=0.3, first=1.25),
        result("plain", (), "plain", numpy=0.5, numba=0.1),
        result("without_numba", ("serial",), numpy=10),
    ]
    assert [line[1:] for line in tables.summary(results)] == [
        ["all of 3", "0.30", "1.30", "NO"],
        ["nest, of 1", "0.90", "0.80", "yes"],
        ["all of 4", "10.00", "5.00", "yes"],
        ["plain, of 4", "0.50", "0.90", "NO"],
        ["mixed, of 4", "1.25", "1.00", "NO"],
    ]
    assert tables.reasons(results) == "- plain (plain): a reason"


def test_no_bar_is_met_once_a_program_has_failed():
    fast, failed = result("fast", ("serial",), numpy=9, numba=9), Result("failed", Timings({}, {"exprc": "wrong"}))
    assert {line[-1] for line in tables.summary([fast])} == {"yes"}
    assert {line[-1] for line in tables.summary([fast, failed])} == {"NO"}
    assert "FAILED" in tables.programs_table([failed], markdown=False)


def test_the_table_says_where_numba_does_not_compile_or_is_wrong():
    wrong = result("wrong", numpy=2, numba=2)
    wrong.is_numba_wrong = True
    *_, first, second = tables.programs_table([result("refused", numpy=2), wrong], markdown=True).splitlines()
    assert (first.split(" | ")[2], second.split(" | ")[2]) == ("does not compile", "2000 WRONG")


@sweep
@pytest.mark.skipif(sys.platform == "win32", reason="the benchmark stops its processes with signals")
@pytest.mark.parametrize(
    ("name", "failures"), [("writes", {}), ("differs", {"exprc": "call 1 differs from plain Python's"})]
)
def test_a_program_is_timed_only_if_its_writes_are_plain_pythons(file, name, failures):
    pytest.importorskip("scipy")
    measured = measure(name, file, parse_options(["--rounds", "1"]), peers=())
    assert measured.timings.failures == failures
    assert (measured.ratio("numpy") is None) == (measured.explained is None) == bool(failures)
