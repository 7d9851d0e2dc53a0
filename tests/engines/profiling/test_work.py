"""A kernel's bytes and FLOPs are those of its formula, and its shares follow from those and the limits."""

from collections import Counter

import numpy as np
import pytest

from exprc import CpuEngine, dsl
from exprc.engines.profiling.cpu_limits import CpuLimits, cpu_limits
from exprc.engines.profiling.limits import Limits
from exprc.engines.profiling.work import Work, work_of
from exprc.engines.runner import runner_of
from exprc.ir.graph.nodes import signature
from exprc.ir.kernel.launch import Buffer
from tests.helpers import floats


def attention(q, k, v):
    scores = q @ k.T
    weights = dsl.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def decaying(a, b):
    return dsl.scan(lambda h, row: (row[0] * h + row[1],) * 2, np.zeros(7, np.float32), (a, b))[1]


@pytest.mark.parametrize(
    ("formula", "shapes", "elements", "flops"),
    [
        (lambda a, b: a * b + a, [(5, 7), (5, 7)], 3 * 35, 2 * 35),
        (lambda x, w: x * (w + w), [(5, 7), (7,)], 2 * 35 + 7, 35 + 7),
        (lambda x, w: x * (w + w), [(0, 7), (7,)], 0, 0),
        (lambda x: x[::2, :3] + 1, [(5, 7)], 2 * 9, 9),
        (lambda x: x[1:] + x[:-1], [(50,)], 50 + 49, 49),
        (lambda x: x / x.sum(1, keepdims=True), [(5, 7)], 2 * 35, 2 * 35),
        (lambda a, b: a @ b + 1, [(5, 7), (7, 3)], 35 + 21 + 15, 2 * 105 + 15),
        (lambda a, b: a @ b, [(2, 5, 7), (7, 3)], 70 + 21 + 30, 2 * 210),
        (lambda x: x.cumsum(1), [(5, 7)], 2 * 35, 35),
        (lambda x: x[np.array([4, 1], np.int32)], [(50, 7)], 2 * 14 + 2, 0),
        (attention, [(5, 7), (11, 7), (11, 3)], 35 + 77 + 33 + 15, 2 * 55 * 7 + 4 * 55 + 2 * 55 * 3 + 15),
        (decaying, [(5, 7), (5, 7)], 3 * 35 + 7, 2 * 35),
    ],
)
def test_each_value_counts_once(formula, shapes, elements, flops):
    root = formula(*[dsl.leaf(floats(*shape).copy()) for shape in shapes])._node
    leaves = signature([root])[1]
    plan = runner_of(CpuEngine()).plan([root], leaves, [leaf.value for leaf in leaves], [None])
    (work,) = [work_of(launch, plan) for launch in plan.launches]
    assert (work.bytes, work.flops) == (4 * elements, flops)


class MadeUp(Limits):
    """Its cache holds 1000 bytes, and is ten times as fast as its memory."""

    def fma(self):
        return 50

    def read(self, working_set):
        return 40 if working_set <= 1000 else 4

    def copy(self, working_set, in_place=False):
        return self.read(working_set) / 2


def test_temporaries_come_from_the_cache_and_arguments_from_memory():
    read = Counter({Buffer("argument", 0): 400, Buffer("temporary", 0): 120})
    work = Work(read, Counter({Buffer("temporary", 1): 40}), flops=100, float64_flops=25)
    assert MadeUp().least_seconds(work, 5000) == pytest.approx((400 / 4 + 80 / 40 + 80 / 20, 125 / 50))


def test_a_rate_is_measured_once(monkeypatch):
    limits = cpu_limits(1, CpuEngine().target)
    rates = limits.fma(), limits.read(70000), limits.copy(70000)
    monkeypatch.delattr(CpuLimits, "_run")
    again = cpu_limits(1, CpuEngine().target)
    assert (again.fma(), again.read(80000), again.copy(80000)) == rates and min(rates) > 0
