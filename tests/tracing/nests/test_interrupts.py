"""A serial kernel lets signal handlers and other threads run, and stops between two trips when they ask."""

import _thread
import threading
import types

import numpy as np
import pytest

from exprc import jit

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def once_it_runs(counts, action):
    """Has another thread act after the loop has made a trip, which that thread sees only if the kernel lets it run."""

    def wait_and_act():
        while not counts.any():
            pass
        action()

    thread = threading.Thread(target=wait_and_act, daemon=True)
    thread.start()
    return thread


def endless_while(counts):
    while True:
        counts += 1


def endless_for(counts):
    for _ in range(2**62):
        counts[0] += 1
        counts[1:] = counts[0]


def endless_innermost_for(counts):
    for i in range(2**62):
        counts[0] = counts[1] = counts[0] * 0.5 + i % 7 + 1


@pytest.mark.parametrize(("function", "size"), [(endless_while, 1000), (endless_for, 100), (endless_innermost_for, 2)])
def test_ctrl_c_ends_a_loop_between_two_trips(function, size):
    jitted = jit(function)
    for _ in range(2):
        counts = np.zeros(size)
        with pytest.raises(KeyboardInterrupt):
            once_it_runs(counts, _thread.interrupt_main)
            jitted(counts)
        assert counts[0] > 0 and (counts == counts[0]).all()
    assert [kernel.form for kernel in jitted.explain(counts).kernels] == ["serial"]


def test_a_function_that_catches_ctrl_c_keeps_its_variables():
    @jit
    def count(counts):
        trips = 0
        try:
            while True:
                trips += 1
                counts[0] += 1
        except KeyboardInterrupt:
            return trips

    for _ in range(2):
        once_it_runs(counts := np.zeros(1), _thread.interrupt_main)
        assert count(counts) == counts[0] > 0


def test_a_loop_sees_a_flag_that_another_thread_sets():
    @jit(fullgraph=True)
    def spin(control, counts):
        while control.is_running and not counts[1]:
            counts[0] += 1

    control = types.SimpleNamespace(is_running=True)
    once_it_runs(counts := np.zeros(2), lambda: counts.fill(1))
    spin(control, counts)
    once_it_runs(counts := np.zeros(2), lambda: setattr(control, "is_running", False))
    spin(control, counts)
    assert counts[0] > 0
