"""Submissions, batches and barriers. The software device gives right numbers without barriers, so we look at them."""

import os
import sys
import threading

import numpy as np
import pytest

import exprc
from exprc import DeviceError, dsl
from exprc.engines.gpu.hazards import Footprint, place_barriers
from tests.helpers import assert_close, assert_equal, floats, refused, run_python, softmax, value, whole
from tests.stacks import STACKS, new_gpu_engine, validation_messages


def footprint(reads, writes):
    return Footprint({*reads, *writes}, {*writes})


@pytest.mark.parametrize(
    ("work", "barriers"),
    [
        ([("a", "b"), ("b", "c")], [False, True]),
        ([("a", "b"), ("c", "a")], [False, True]),
        ([("a", "b"), ("c", "b")], [False, True]),
        ([("a", "b"), ("a", "c"), ("a", "d")], [False, False, False]),
        ([("a", "b"), ("c", "d"), ("b", "e"), ("d", "f"), ("e", "g")], [False, False, True, False, True]),
    ],
    ids=["read after write", "write after read", "write after write", "shared reads", "one barrier serves all"],
)
def test_a_barrier_goes_before_a_conflict_only(work, barriers):
    assert place_barriers(footprint(*each) for each in work)[0] == barriers


def queued(engine):
    """A letter for each command buffer of the open batch: | is a barrier."""
    runtime = engine._gpu.runtime
    return "".join("|" if x == runtime._barrier.commands else "w" for x in runtime._queued[0 : runtime._queued_count])


def test_barriers_between_plans(vulkan):
    a, b, c, d = (vulkan.from_matrix(whole(64, seed=seed)) for seed in range(4))

    def copy(source, target):
        dsl.compute_into(vulkan, dsl.leaf(source), target)

    with vulkan.batch():
        copy(a, b)
        start = len(queued(vulkan))
        copy(a, c)
        copy(b, d)  # reads what was written
        copy(a, b)  # writes what was read
        copy(c, b)  # writes what was written
        vulkan.write(c, whole(64))
        assert queued(vulkan)[start:] == "w|w|w|w|w"


def test_a_plan_conflicts_by_its_first_and_its_last_dispatches(vulkan):
    a, b, out = (vulkan.from_matrix(whole(16, 16, seed=seed)) for seed in range(3))
    chain = exprc.jit(lambda a, b: (a @ a) @ b)
    chain(a, b)
    with vulkan.batch():
        dsl.compute_into(vulkan, dsl.leaf(out), b)  # read after the plan's own barrier
        start = len(queued(vulkan))
        vulkan._gpu.runtime._since_barrier = Footprint({*b._storage.pages}, {*b._storage.pages})
        result = chain(a, b)
        dsl.compute_into(vulkan, dsl.leaf(out), a)  # read before it
        dsl.compute_into(vulkan, dsl.leaf(result), b)
        assert queued(vulkan)[start:] == "ww|w"


def test_the_validation_layer_notices_a_missing_barrier(vulkan, monkeypatch):
    from exprc.engines.gpu.vulkan.recording import CommandRecording

    monkeypatch.setattr(CommandRecording, "barrier", lambda self: None)
    x = dsl.leaf(floats(20, 20))
    value(vulkan, (x @ x) @ x)
    assert any("SYNC-HAZARD-READ-AFTER-WRITE" in message for message in validation_messages)
    validation_messages.clear()


def test_a_replayed_plan_is_one_recording_and_one_submission(vulkan, monkeypatch):
    x, runtime = vulkan.from_matrix(floats(40, 40)), vulkan._gpu.runtime
    block = exprc.jit(lambda x, scale: softmax(x @ x * scale, 0) @ x)
    for _ in range(3):
        result = block(x, 0.5)
    before, launches = runtime.submissions, vulkan.stats().launches
    with monkeypatch.context() as patch:
        patch.setattr(runtime._commands, "begin", None)
        for _ in range(100):
            result = block(x, 0.5)
    assert (runtime.submissions - before, vulkan.stats().launches - launches) == (100, 300)
    assert_close(result, softmax(floats(40, 40) @ floats(40, 40) * 0.5, 0) @ floats(40, 40), 1e-4)
    before = runtime.submissions
    block(x, 0.25)  # the new scalar travels with the plan
    assert runtime.submissions == before + 1


def test_a_batch_is_one_submission_and_keeps_program_order(vulkan):
    x, runtime = vulkan.create_tensor(100), vulkan._gpu.runtime
    before = runtime.submissions
    with vulkan.batch():
        with vulkan.batch():
            for number in range(200):
                vulkan.add_inplace(x, np.full(100, number, np.float32))
                vulkan.scale_inplace(x, (-1.0) ** number)
        assert runtime.submissions == before
    assert runtime.submissions == before + 1 and runtime.finished_epoch == runtime.epoch
    expected = 0
    for number in range(200):
        expected = (expected + number) * (-1) ** number
    assert_equal(x, np.full(100, expected, np.float32))


def test_flushing_submits_without_waiting_and_reading_waits(vulkan):
    runtime = vulkan._gpu.runtime
    with vulkan.batch():
        x = vulkan.from_matrix(whole(9))
        vulkan.flush_batch()
        assert runtime.submissions == 1 and runtime.finished_epoch < runtime.epoch
        vulkan.scale_inplace(x, 2.0)
        assert_equal(x, whole(9) * 2)


def test_a_batch_past_the_queue_is_cut(vulkan, monkeypatch):
    from exprc.engines.gpu.vulkan import runtime

    monkeypatch.setattr(runtime, "MAX_QUEUED", 7)
    x = vulkan.create_tensor(4)
    with vulkan.batch():
        for _ in range(50):
            vulkan.add_inplace(x, np.ones(4, np.float32))
    assert_equal(x, np.full(4, 50, np.float32))


def test_an_array_may_change_once_a_call_returns(gpu):
    x = whole(1000)
    with gpu.batch():
        doubled = dsl.compute(gpu, dsl.leaf(x) * 2)
        x[:] = 0
    assert_equal(doubled, whole(1000) * 2)


def test_a_plan_for_two_tensors_is_not_replayed_on_one(gpu):
    @exprc.jit
    def shift(source, target):
        target[1:] = source[:-1]

    a, b = gpu.from_matrix(whole(5000)), gpu.create_tensor(5000)
    shift(a, b)
    shift(a, a)
    assert_equal(np.asarray(a)[1:], whole(5000)[:-1])
    assert_equal(np.asarray(b)[1:], whole(5000)[:-1])


def test_a_batch_must_be_open_to_end(gpu):
    with refused(ValueError, "no-batch"):
        gpu.end_batch()


def test_a_lost_device_is_named_and_a_new_engine_works(vulkan, monkeypatch):
    from exprc.engines.gpu.vulkan import runtime

    class Driver:
        def __getattr__(self, name, real=runtime.lib):
            return (lambda *_: runtime.vk.VK_ERROR_DEVICE_LOST) if name == "vkQueueSubmit" else getattr(real, name)

    with monkeypatch.context() as patch, refused(DeviceError, "device-lost", "new GpuEngine"):
        patch.setattr(runtime, "lib", Driver())
        vulkan.create_tensor(3)
    fresh = new_gpu_engine()
    assert fresh._gpu.runtime._device is not vulkan._gpu.runtime._device
    assert_equal(fresh.create_tensor(3), np.zeros(3, np.float32))


def test_many_threads_share_engines_and_a_device(gpu, stack_name):
    engines, results = [gpu, new_gpu_engine(stack_name)], {}

    def work(number):
        engine = engines[number % 2]
        total = engine.create_tensor(300)
        for _ in range(20):
            total = dsl.compute(engine, dsl.leaf(total) + dsl.leaf(np.full(300, number, np.float32)) * 1.0)
        results[number] = np.asarray(total)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_equal([results[number] for number in range(8)], np.arange(8, dtype="f")[:, None].repeat(300, 1) * 20)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_the_parent_goes_on(gpu, stack_name):
    done = run_python(f"""
        import os, signal, sys, numpy as np, exprc
        engine = exprc.GpuEngine(**{STACKS[stack_name]})
        x = engine.from_matrix(np.zeros(3, np.float32))
        engine.add_inplace(x, engine.from_matrix(np.ones(3, np.float32)))
        if not os.fork():
            signal.alarm(20)
            for attempt in (lambda: np.asarray(x), exprc.GpuEngine):
                try:
                    attempt()
                except exprc.DeviceError as error:
                    print(error.code)
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
        engine.add_inplace(x, x)
        print(np.asarray(x))
    """)
    assert done.stdout == "forked\nforked\n[2. 2. 2.]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can skip exit handlers")
def test_a_forked_child_runs_a_drivers_exit_handler_only_if_no_gpu_was_used(vulkan):
    """The handler stands for that of NVIDIA's driver, which in a child would destroy the parent's device."""
    done = run_python("""
        import ctypes, os, sys, exprc
        library = ctypes.CDLL(None)
        library.strdup.restype = ctypes.c_void_p
        library.__cxa_atexit(library.puts, ctypes.c_void_p(library.strdup(b"handler")), None)
        for when in ("before", "after"):
            if not os.fork():
                print(when)
                sys.exit()
            os.wait()
            engine = exprc.GpuEngine()
    """)
    assert done.stdout.split() == ["before", "handler", "after", "handler"]


def test_ctrl_c_neither_repeats_nor_loses_finished_calls(vulkan):
    done = run_python(
        """
        import random, signal, numpy as np, exprc
        engine = exprc.GpuEngine()
        x, one = engine.create_tensor(64), engine.from_matrix(np.ones(64, np.float32))
        engine.add_inplace(x, one)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(200):
            before, finished = engine.get_index(x, 0), 0
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 2e-3))
                while True:
                    engine.add_inplace(x, one)
                    finished += 1
            except KeyboardInterrupt:
                assert engine.get_index(x, 0) - before in (finished, finished + 1)
        engine.add_inplace(x, one)  # and the process ends with this in flight
        print("survived")
        """
    )
    assert done.stdout == "survived\n"


def test_times_come_from_the_device(stack_name, monkeypatch, capsys):
    monkeypatch.setenv("EXPRC_DEBUG", "time")
    engine, x = new_gpu_engine(stack_name), whole(64, 64)
    expr = (dsl.leaf(x) @ x).sum(0)
    assert_equal(value(engine, expr), (x @ x).sum(0))
    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert [line[1] for line in lines] == [f"key={kernel.key}" for kernel in dsl.explain(engine, expr).kernels]
    assert all(0 < float(line[2]) < 1e8 for line in lines)


def test_each_dispatch_is_labelled_with_its_key(vulkan, monkeypatch):
    from exprc.engines.gpu.vulkan.api import text

    device, labels = vulkan._gpu.runtime._device, []
    begin = device.begin_label
    monkeypatch.setattr(device, "begin_label", lambda *given: [labels.append(text(given[1].pLabelName)), begin(*given)])
    expr = softmax(dsl.leaf(floats(9, 9)) @ floats(9, 9))
    dsl.compute(vulkan, expr)
    assert labels == [kernel.key for kernel in dsl.explain(vulkan, expr).kernels]


@pytest.mark.usefixtures("usual_collection")
def test_tensors_can_be_read_while_the_process_ends(gpu, stack_name):
    done = run_python(f"""
        import atexit, numpy as np, exprc
        atexit.register(lambda: print(np.asarray(saved)))
        saved = exprc.GpuEngine(**{STACKS[stack_name]}).from_matrix(np.ones(2, np.float32))
    """)
    assert done.stdout == "[1. 1.]\n"
