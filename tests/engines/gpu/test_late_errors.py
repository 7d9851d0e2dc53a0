"""A bad index belongs to the results of its call and to what is computed from them, and to no other tensor."""

import copy
import gc
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exprc
from exprc import BoundsError, Out, Shader, Spec, Tensor, dsl, nn, register_kernel
from exprc.engines.gpu.outcomes import Outcome
from exprc.engines.primitives import table
from tests.helpers import assert_equal, refused, whole

X = whole(4)
GOOD, BAD = np.int64([3, 0, 1, 2]), np.int64([3, 0, 4, 2])
COPIES = """#version 450
layout(local_size_x = 4) in;
layout(binding = 0) buffer Source { float source[]; };
layout(binding = 1) buffer Target { float target[]; };
void main() { target[gl_LocalInvocationID.x] = source[gl_LocalInvocationID.x]; }
"""


def bad_index(match=None):
    return refused(BoundsError, "index-out-of-range", match)


def picked(gpu, x, ids):
    return dsl.compute(gpu, dsl.leaf(x)[dsl.leaf(ids)])


def added(gpu, a, b):
    return dsl.compute(gpu, dsl.leaf(a) + dsl.leaf(b))


def on_device(gpu, ids):
    return added(gpu, ids, np.zeros_like(ids))


def test_every_read_of_a_failed_result_raises_and_no_other_does(gpu):
    x = gpu.from_matrix(X)
    before, failed, after = (picked(gpu, x, on_device(gpu, ids)) for ids in (GOOD, BAD, GOOD))
    reads = np.asarray, gpu.to_matrix, lambda t: gpu.read(t, X.copy()), lambda t: gpu.get_index(t, 0)
    for read in reads:
        assert_equal(x, X)
        with bad_index():
            read(failed)
        assert_equal(before, X[GOOD])
        assert_equal(after, X[GOOD])


@pytest.mark.parametrize("is_known", [False, True])
def test_the_error_goes_with_all_that_is_computed_from_the_result(gpu, is_known):
    with gpu.batch():
        failed, good = picked(gpu, X, BAD), picked(gpu, X, on_device(gpu, GOOD))
        if is_known:
            np.asarray(good)
        jitted = exprc.jit(lambda a, b: a + b)
        derived = [added(gpu, good, failed), gpu.clone(failed), copy.deepcopy(failed), picked(gpu, failed, GOOD)]
        derived += [jitted(derived[0], good) for _ in range(2)]
        unrelated = added(gpu, good, good)
    for tensor in derived:
        with bad_index():
            np.asarray(tensor)
    assert_equal(unrelated, X[GOOD] * 2)


def test_the_error_names_the_line_of_the_call(gpu):
    failed, line = dsl.compute(gpu, dsl.leaf(X)[dsl.leaf(BAD)]), inspect.currentframe().f_lineno
    with bad_index(f"test_late_errors.py:{line} "):
        np.asarray(added(gpu, failed, failed))


def test_each_result_has_its_own_kind_of_error(gpu):
    failed, power = picked(gpu, X, BAD), dsl.compute(gpu, dsl.leaf(GOOD) ** dsl.leaf(-GOOD))
    with refused(ValueError, "negative-power"):
        np.asarray(power)
    with bad_index():
        np.asarray(failed)


def test_another_thread_hears_only_of_the_tensors_that_it_reads(gpu):
    failed = picked(gpu, X, BAD)
    with ThreadPoolExecutor(1) as other:
        assert_equal(other.submit(lambda: np.asarray(picked(gpu, X, GOOD))).result(), X[GOOD])
        with bad_index():
            other.submit(np.asarray, failed).result()


def test_a_failed_tensor_is_not_written_over_a_good_one(gpu):
    @exprc.jit
    def bump(array, tensor, step):
        array += 1
        tensor += step

    array, tensor, failed = X.copy(), gpu.from_matrix(X), picked(gpu, X, BAD)
    for write in (gpu.add_inplace, gpu.copy_from, lambda *tensors: bump(array, *tensors)):
        with bad_index():
            write(tensor, failed)
    bump(array, tensor, tensor)  # a call that does not touch it is not concerned
    assert_equal(array, X + 1)
    assert_equal(tensor, X * 2)


def test_only_overwriting_all_of_it_makes_a_failed_tensor_good(gpu):
    uploaded, computed = picked(gpu, X, BAD), picked(gpu, X, BAD)
    gpu.set_index(uploaded, 0, 1.0)
    with bad_index():
        dsl.compute_into(gpu, dsl.scatter(computed, GOOD[:1], X[:1]), computed)
    for tensor in (uploaded, computed):
        with bad_index():
            np.asarray(tensor)
    gpu.write(uploaded, X)
    dsl.compute_into(gpu, dsl.leaf(X) + X, computed)
    assert_equal(uploaded, X)
    assert_equal(computed, X * 2)


def test_a_failed_tensors_memory_serves_a_good_one(gpu):
    picked(gpu, X, BAD)
    assert_equal(added(gpu, X, X), X * 2)


def test_a_failed_weight_is_not_saved(gpu, tmp_path):
    layer = nn.Linear(4, 4, engine=gpu)
    layer.bias = nn.Parameter(picked(gpu, X, BAD))
    np.asarray(layer.weight.data)
    with bad_index():
        nn.save(tmp_path / "layer.safetensors", layer)
    assert not list(tmp_path.iterdir())


def test_a_hand_written_shader_passes_the_error_on(gpu, monkeypatch):
    monkeypatch.setattr(table, "_registered", dict(table._registered))

    @register_kernel("copied")
    def copied(source: Tensor):
        return Shader(COPIES, 1, result=Spec(4))

    @register_kernel("copy_into")
    def copy_into(source: Tensor, target: Out[Tensor]):
        return Shader(COPIES, 1)

    result, target = gpu.call("copied", picked(gpu, X, BAD)), gpu.from_matrix(X)
    with bad_index():
        gpu.call("copy_into", result, target)
    with bad_index():
        np.asarray(result)
    assert_equal(target, X)


def test_indices_that_have_changed_since_their_upload_are_checked_anew(gpu):
    out = gpu.from_matrix(X)
    for spoil in (lambda ids: gpu.set_index(ids, 1, 4), lambda ids: gpu.add_inplace(ids, ids)):
        spoil(ids := gpu.from_matrix(GOOD))
        with bad_index():
            dsl.compute_into(gpu, dsl.leaf(X)[dsl.leaf(ids)], out)
    assert_equal(out, X)


def test_the_host_does_not_wait_for_indices_that_came_from_it(gpu, monkeypatch):
    out, expected = gpu.from_matrix(X), X
    for ids in (GOOD, gpu.from_matrix(GOOD)):
        with monkeypatch.context() as patch:
            patch.setattr(gpu._gpu.runtime, "wait", None)
            dsl.compute_into(gpu, dsl.leaf(out)[dsl.leaf(ids)] + dsl.leaf(picked(gpu, X, ids)), out)
        expected = expected[GOOD] + X[GOOD]
    assert_equal(out, expected)


def test_a_long_loop_keeps_no_record_of_its_finished_calls(gpu):
    ids, x = on_device(gpu, GOOD), picked(gpu, X, BAD)
    for _ in range(300):
        x = picked(gpu, x, ids)
    assert sum(type(each) is Outcome for each in gc.get_objects()) < 150
    with bad_index():
        np.asarray(x)
