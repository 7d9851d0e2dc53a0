"""What strict mode falls back on: one variant for each kernel, which is right at every size and stride."""

import numpy as np
import pytest

from exprc import dsl
from exprc.codegen_spirv.profiles import Limits
from tests.helpers import assert_equal, value, whole
from tests.random_expressions import checks
from tests.random_expressions.test_random_programs import PURE_MIXES, for_programs, scales
from tests.stacks import STACKS, new_gpu_engine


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
