"""Cutting loops where reshapes divide them leaves the results as they were, and takes the quotients away."""

import numpy as np
import pytest

from exprc import dsl
from exprc.codegen_cpu.targets import host_targets
from exprc.ir.kernel.reshapes import split_at_reshapes
from tests.random_expressions.guarded_engine import GuardedEngine


class SplittingEngine(GuardedEngine):
    def _launch(self, launch, pointers, scalars):
        self.launch = split_at_reshapes(launch)
        return super()._launch(self.launch, pointers, scalars)


# The function, its operands' shapes, the lengths of the loops afterwards, and whether a quotient is left.
CASES = {
    "groups": (lambda q, s: (q * s[..., None]).reshape(5, 96) + 1, [(5, 3, 32), (5, 3)], [5, 3, 32], False),
    "repeat": (lambda q, s: q * np.repeat(s, 4, 1), [(5, 12), (5, 3)], [5, 3, 4], False),
    "three axes": (lambda x: x.T.reshape(-1) + 1, [(2, 3, 5)], [5, 3, 2], False),
    "backwards": (lambda x: x.T.reshape(-1)[::-1] + 1, [(4, 6)], [6, 4], False),
    "every other": (lambda x: x.T.reshape(-1)[1::2] + 1, [(4, 6)], [6, 2], False),
    "two reshapes": (lambda x: x.T.reshape(2, 12).T.reshape(-1) + 1, [(4, 6)], [3, 4, 2], False),
    "joined": (lambda a, b: np.stack([a, b], -1).reshape(3, 8) + 1, [(3, 4), (3, 4)], [3, 4, 2], False),
    "cut short": (lambda x: x.T.reshape(-1)[:22] + 1, [(4, 6)], [22], True),
    "shifted": (lambda x: x.T.reshape(-1)[1:21] + 1, [(4, 6)], [20], True),
}


@pytest.mark.parametrize("name", CASES)
def test_loops_are_cut_where_that_removes_a_quotient(name):
    function, shapes, lengths, divides = CASES[name]
    operands = [np.arange(np.prod(shape), dtype=np.float32).reshape(shape) - len(shape) for shape in shapes]
    engine = SplittingEngine(host_targets()[-1].name)
    np.testing.assert_array_equal(dsl.compute(engine, function(*map(dsl.leaf, operands))), function(*operands))
    kernel = engine.launch.kernel
    assert [loop.length for nest in engine.launch.nests for loop in nest] == lengths
    assert any(kernel.body[number].op == "quotient" for number in kernel.live) == divides
