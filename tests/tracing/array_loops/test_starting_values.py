"""Rolled loops that start from no array of the caller's."""

import numpy as np

import exprc


def test_a_loop_may_start_from_constants_alone():
    def relax(steps):
        grid = np.linspace(0, 1, 6)
        u = np.sin(grid)
        for _ in range(steps):
            u = u / 2 + grid
        return u

    jitted = exprc.jit(relax, fullgraph=True)
    for steps in (40, 40, 12):
        np.testing.assert_allclose(jitted(steps), relax(steps), rtol=1e-12)
