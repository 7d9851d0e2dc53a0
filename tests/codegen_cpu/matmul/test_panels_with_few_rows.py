"""A few rows meet a weight that lies in panels, which a task streams through one at a time."""

import re

import numpy as np
import pytest

from exprc import CpuEngine, jit, nn
from exprc.codegen_cpu.llvm import compiler
from exprc.codegen_cpu.targets import TARGETS, abi_of, host_targets
from tests.helpers import assert_equal, assert_same, floats, whole
from tests.nn.test_freezing import Own
from tests.stacks import sweep

FORMULAS = {
    "a bias and a residual": lambda m, x: x @ m.weight.T + m.weight[:, 0] + x[:, :1],
    "a computed left operand": lambda m, x: (x + 1) @ m.weight.T,
    "a transposed result": lambda m, x: (x @ m.weight.T).T.copy(),
    "a batch": lambda m, x: np.stack([x, -x]) @ m.weight.T,
}


def code_of(jitted, x):
    return jitted.explain(x).kernels[-1]._code[0]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=sweep)])
@pytest.mark.parametrize("rows", [1, 16, *[pytest.param(x, marks=sweep) for x in (3, 7, 19, 128)]])
@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)
def test_each_height_streams_the_panels(target, rows, dtype):
    weight, x = whole(192, 601, dtype=dtype), whole(rows, 601, dtype=dtype)
    jitted = jit(nn.freeze(Own(lambda m, x: x @ m.weight.T, CpuEngine(target=target.name), weight=weight)))
    assert code_of(jitted, x).variant.prefetches
    assert_equal(jitted(x), x @ weight.T)


@sweep
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_work_around_the_product(name, rows):
    weight, x = whole(160, 601), whole(rows, 601)
    frozen = nn.freeze(Own(FORMULAS[name], CpuEngine(), weight=weight))
    assert_equal(jit(frozen)(x), FORMULAS[name](type("Plain", (), {"weight": weight}), x))


def test_the_number_of_threads_changes_no_bit():
    weight, x = floats(128, 2000), floats(16, 2000)
    one, five = (nn.freeze(Own(lambda m, x: x @ m.weight.T, CpuEngine(count), weight=weight)) for count in (1, 5))
    assert_same(jit(one)(x), jit(five)(x))


@sweep
@pytest.mark.parametrize("rows", [16, 512])
def test_an_epilogue_pushes_no_sum_out_of_its_register(rows):
    engine = CpuEngine()
    target = TARGETS[engine.target]
    if not (target.is_x86 and target.has_fma):
        pytest.skip("this reads x86 assembly")
    model = nn.freeze(nn.Sequential(nn.Linear(256, 256, engine=engine), nn.GELU("tanh")))
    module = compiler._parse(code_of(jit(model), floats(rows, 256)).source(), target, abi_of(target))
    blocks = re.split(r"\n(?=\.?LBB)", compiler._machine(target, abi_of(target), 2).emit_assembly(module))
    tiles = [x for x in blocks if x.count("vfmadd231ps") >= 12 and "vdivps" not in x and "vrcp" not in x]
    assert tiles and not any(re.search(r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm", x) for x in tiles)
