import itertools

import numpy as np

from exprc import CpuEngine, dsl


def test_a_plan_for_arrays_that_lie_apart_is_not_taken_for_any_that_meet():
    engine = CpuEngine()
    apart = [0, 100, 200, 300]  # Two arrays are written, and two are read backwards.
    moved = [
        [*apart[:read], apart[written] + shift, *apart[read + 1 :]]
        for written, read, shift in itertools.product((0, 1), (2, 3), (39, 40, 1))
    ]
    for starts in [apart, *moved, apart]:
        memory = np.arange(400.0)
        first, second, *sources = (memory[start : start + 40] for start in starts)
        expected = [source[::-1] + 0.5 for source in sources]
        dsl.compute_into(engine, tuple(dsl.leaf(source)[::-1] + 0.5 for source in sources), (first, second))
        np.testing.assert_array_equal([first, second], expected)
