"""Each traversal, at sizes that reach it and leave ragged edges."""

import dataclasses
import re
import subprocess

import numpy as np
import pytest

from exprc import dsl
from exprc.codegen_spirv.dispatches import DispatchPlanner, array_sizes
from exprc.codegen_spirv.limits.profiles import Profile
from exprc.codegen_spirv.matmul.gemm import GemmTraversal
from exprc.codegen_spirv.reduce.teams import ReduceTraversal
from exprc.ir.graph.nodes import signature
from exprc.store.shader_jobs import ShaderJob
from tests.helpers import assert_equal, value, whole
from tests.stacks import new_gpu_engine


def disassembled(spirv):
    return subprocess.run(["spirv-dis", "-"], input=spirv, capture_output=True, check=True).stdout.decode()


def centred(axis):
    return lambda x: x - x.max(axis, keepdims=True) + x.sum(axis, keepdims=True)


def dispatches_of(engine, expr):
    leaves = signature([expr._node])[1]
    plan = engine._runner.plan([expr._node], leaves, [engine._runner.argument(x.value) for x in leaves], [None])
    return DispatchPlanner(array_sizes(plan), engine._gpu.limits, engine._gpu.profile).dispatches(*plan.launches)


def is_vector(dispatch):
    return any(binding.vector for binding in dispatch.variant.bindings)


def is_gemm(side, swapped=False):
    return lambda first, *_: first.variant.traversal == GemmTraversal(1, side, swapped)


def is_gemv(first, *_):
    return isinstance(first.variant.traversal, ReduceTraversal)


# The function, its operands' shapes and dtype, and what must hold of its dispatches.
CASES = {
    "vector map": (lambda a, b: a * b + 1, [(37, 100), (100,)], "f4", is_vector),
    "vector map of halves": (lambda a, b: a * b, [(37, 100), (37, 1)], "f2", is_vector),
    "vector map of bytes": (lambda a: a + a[::-1], [(37, 100)], "i1", is_vector),
    "odd map of bytes": (lambda a: a[1:] + a[:-1], [(1000,)], "i1", lambda x: not is_vector(x)),
    "short rows": (centred(1), [(1001, 3)], "f4", lambda x: x.arguments["team"] == 4),
    "long rows": (centred(1), [(19, 1028)], "f4", lambda x: is_vector(x) and x.variant.traversal.whole_group),
    "columns": (centred(0), [(101, 333)], "f4", lambda x: x.arguments["spread"] == 32),
    "one long row": (centred(0), [(300_001,)], "i4", lambda *stages: len(stages) > 2),
    "long columns": (centred(0), [(5001, 35)], "f4", lambda *stages: len(stages) > 2),
    "small tiles": (lambda a, b, c: a @ b + c, [(37, 101), (101, 67), (67,)], "f4", is_gemm(4)),
    "large tiles": (lambda a, b: (a + 1) @ b, [(130, 35, 19), (130, 19, 67)], "f4", is_gemm(8)),
    "transposed operands": (lambda a, b: a.T @ b.T, [(45, 33), (70, 45)], "i4", is_gemm(4)),
    "transposed result": (lambda a, b: (a @ b).T, [(35, 17), (17, 49)], "f4", is_gemm(4, swapped=True)),
    "split depth": (lambda a, b: a @ b - 1, [(9, 4099), (4099, 9)], "f4", lambda *stages: len(stages) == 3),
    "gemv rows": (lambda a, b: a @ b, [(131, 1028), (1028, 3)], "f4", is_gemv),
    "gemv columns": (lambda a, b: a @ b, [(171,), (171, 2305)], "f4", is_gemv),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("profile", [None, Profile()], ids=["full", "baseline"])
def test_a_traversal_is_exact(stack_name, name, profile):
    function, shapes, dtype, holds = CASES[name]
    engine, operands = new_gpu_engine(stack_name, profile), [whole(*shape, dtype=dtype) for shape in shapes]
    expr = function(*map(dsl.leaf, operands))
    assert holds(*dispatches_of(engine, expr))
    assert_equal(value(engine, expr), function(*operands))


def test_subgroups_are_used_only_where_the_profile_has_them():
    expr = dsl.leaf(whole(4, 1024)).sum(1)
    for subgroups in (False, True):
        (kernel,) = dsl.explain(new_gpu_engine(profile=Profile(subgroups)), expr).kernels
        assert ("subgroupAdd" in kernel.source) == subgroups


def test_sizes_and_scalars_are_not_in_the_shader(gpu):
    def source(rows, columns, scale):
        x = dsl.leaf(np.zeros((rows, columns), np.float32))
        return [kernel.source for kernel in dsl.explain(gpu, centred(1)(x @ x.T * scale)).kernels]

    assert source(300, 77, 0.5) == source(412, 30, 3.0)


def test_a_general_variant_declares_that_its_bindings_may_alias(gpu, only_general, monkeypatch, new_process):
    only_general(gpu)
    build, built = ShaderJob.build, []
    monkeypatch.setattr(ShaderJob, "build", lambda job: built.append(build(job)) or built[-1])
    tensor = gpu.from_matrix(x := whole(70))
    dsl.compute_into(gpu, dsl.leaf(tensor) + x, tensor)
    assert_equal(tensor, x + x)
    text = disassembled(built[-1].code)
    assert text.count(" Aliased") == len(re.findall(r" Binding [2-9]", text)) >= 2


@pytest.mark.parametrize("kind", ["software", "discrete"])
def test_only_a_software_device_gets_rolled_loops_and_its_arguments_first(gpu, monkeypatch, pytestconfig, kind):
    if kind == "software" and pytestconfig.getoption("card_shaders"):
        pytest.skip("--card-shaders turns this off")
    runtime, dispatches = gpu._gpu.runtime, []
    prepare = runtime.prepare
    monkeypatch.setattr(runtime, "adapter", dataclasses.replace(runtime.adapter, kind=kind))
    monkeypatch.setattr(runtime, "prepare", lambda given: dispatches.extend(given) or prepare(given))
    x = whole(20, 20)
    assert_equal(value(gpu, dsl.leaf(x) @ x * 3), x @ x * 3)
    text = disassembled(dispatches[0].shader.spirv)
    _, _, after_a_branch = text.partition("%main = OpFunction")[2].partition("OpFunctionEnd")[0].partition("OpBranch")
    assert set(re.findall(r"OpLoopMerge \S+ \S+ (\w+)", text)) == {"DontUnroll" if kind == "software" else "None"}
    assert ("_ptr_PushConstant" in after_a_branch) == (kind == "discrete")
