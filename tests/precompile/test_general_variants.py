"""What strict mode falls back on: one variant for each kernel, which is right at every size and stride."""

import numpy as np
import pytest

from exprc import dsl, jit
from exprc.codegen_spirv.limits.profiles import Limits
from tests.helpers import assert_equal, floats, value, whole
from tests.random_expressions import checks
from tests.random_expressions.test_random_programs import PURE_MIXES, for_programs, scales
from tests.stacks import STACKS, new_gpu_engine, sweep_on_older_cpus


@sweep_on_older_cpus
@scales
def test_random_programs(only_general, target_engine, target_name, scale):
    engine, salt = only_general(target_engine), f"general {target_name}"
    count = (12 if target_name in STACKS else 20) * scale
    for_programs(2 * count, PURE_MIXES, lambda program: checks.check_compute_into(program, engine), salt)
    for_programs(count, ["writes"], lambda program: checks.check_jit(program, engine), salt)


CASES = {
    "many loops": (lambda a: a.transpose(6, 4, 2, 0, 5, 3, 1) + 1, [(2, 3, 2, 3, 2, 3, 2)]),
    "pages": (lambda a, b: a * b, [(70, 301), (301,)]),
    "long sweeps": (lambda a: a - a.max() + a.sum(), [(40_000,)]),
    "product": (lambda a, b: a @ b.T, [(20, 130), (50, 130)]),
    "gather": (lambda a: a[np.array([199, 0, 100])], [(200, 30)]),
    "nothing": (lambda a, b: (a @ b).sum(0) + 1, [(3, 0), (0, 5)]),
}


@pytest.mark.parametrize("name", CASES)
def test_work_past_a_devices_limits(only_general, stack_name, name):
    engine = only_general(new_gpu_engine(stack_name, limits=Limits(bindings=31, page_bytes=4096, loop_steps=1000)))
    function, shapes = CASES[name]
    operands = [whole(*shape) for shape in shapes]
    assert_equal(value(engine, function(*map(dsl.leaf, operands))), function(*operands))


@pytest.mark.parametrize("head_width", [6, 128])
def test_attention_whose_heads_come_from_a_reshape(only_general, engine, head_width):
    """Its addresses keep their divisions, which are loops on the GPU."""

    def attend(*arrays):
        q, k, v = (x.reshape(2, 150, 2, head_width).swapaxes(1, 2) for x in arrays)
        scores = q @ k.mT / head_width
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return ((weights / weights.sum(-1, keepdims=True)) @ v).swapaxes(1, 2).reshape(2, 150, -1)

    arrays = [floats(2, 150, 2 * head_width, seed=seed) for seed in range(3)]
    expected = attend(*[x.astype(np.float64) for x in arrays])
    np.testing.assert_allclose(jit(attend, engine=only_general(engine))(*arrays), expected, 1e-4, 1e-5)


def test_a_sum_of_more_totals_than_a_device_has_bindings(only_general, engine):
    arrays = [whole(length) for length in range(2, 50)]
    total = jit(lambda arrays: sum(x.sum() for x in arrays), engine=only_general(engine))(arrays)
    assert_equal(total, sum(x.sum() for x in arrays))
