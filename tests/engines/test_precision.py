"""The precision tiers, and the lines that NN_PREC_TRACE prints for them."""

import os
import re

import numpy as np
import pytest

import exprc
from exprc import RegistryMissError, dsl
from tests.helpers import assert_close, assert_equal, assert_same, floats, refused, softmax, value, whole
from tests.precompile.registry_folders import scanned
from tests.random_expressions import checks
from tests.random_expressions.test_random_programs import PURE_MIXES, for_programs
from tests.stacks import new_gpu_engine, slow_on_every_engine, sweep

A, B, C = (floats(7, 33, seed=seed, dtype=np.float16) for seed in range(3))
ROUNDED_ONCE = (A.astype(np.float32) * B + C).astype(np.float16)
MULTIPLY_ADD = """
    @exprc.anchor(*[exprc.Spec((4, 8))] * 3)
    def multiply_add(a, b, c):
        return a * b + c
"""


@pytest.fixture
def trace(monkeypatch, capsys):
    """Gives the lines since it was last called, with K for a key."""
    monkeypatch.setenv("NN_PREC_TRACE", "1")
    return lambda: [
        re.sub(r"key=[0-9a-f]{16} ", "key=K ", x) for x in capsys.readouterr().err.splitlines() if "[prec]" in x
    ]


def multiply_add(engine):
    return value(engine, dsl.leaf(A) * B + C)


def test_each_dispatch_on_narrow_floats_gets_a_line(new_process, trace, new_engine, backend_name):
    engine, expr = new_engine(), (dsl.leaf(A) * B.astype(np.float32)).astype(np.float16)
    tier = "cast" if backend_name == "kompute" else "#x"
    for _ in ("planned", "replayed"):
        dsl.compute(engine, expr)
        assert trace()[-1] == f"[prec] key=K in=[f16,f32] out=f16 tier={tier} source=jit"
    dsl.compute(engine, dsl.leaf(floats(3)) + 1)
    assert trace() == []
    dsl.compute(engine, dsl.leaf(floats(3)).astype("bfloat16"))
    assert trace() == ["[prec] key=K in=[f32] out=bf16 tier=#x source=jit"]


def test_the_key_is_that_of_explain_and_nothing_prints_unasked(engine, new_engine, monkeypatch, capsys):
    multiply_add(engine)
    assert "[prec]" not in capsys.readouterr().err
    monkeypatch.setenv("NN_PREC_TRACE", "1")
    multiply_add(new_engine())
    assert f"[prec] key={dsl.explain(engine, dsl.leaf(A) * B + C).kernels[0].key} " in capsys.readouterr().err


def test_native_arithmetic_needs_asking_and_an_all_float16_elementwise_kernel(new_process, trace):
    assert_same(multiply_add(new_gpu_engine()), ROUNDED_ONCE)
    assert trace() == ["[prec] key=K in=[f16,f16,f16] out=f16 tier=#x source=jit"]
    engine = new_gpu_engine(precision="native")
    result = multiply_add(engine)
    assert trace() == ["[prec] key=K in=[f16,f16,f16] out=f16 tier=#a source=jit"]
    assert_close(result, ROUNDED_ONCE, 4e-3)
    assert (result != ROUNDED_ONCE).any()
    assert_same(result, A * B + C)
    dsl.compute(engine, (dsl.leaf(A).sum(1)))
    dsl.compute(engine, dsl.leaf(A) * B.astype(np.float32))
    assert [line.split()[-2] for line in trace()] == ["tier=#x"] * 2


@pytest.mark.parametrize(
    ("variable", "misses", "tier"),
    [
        ("NN_VULKAN_NO_16BIT_ALU", ["wanted=#a fallback=#x reason=no float16 arithmetic"], "#x"),
        (
            "NN_VULKAN_NO_16BIT_STORAGE",
            [f"wanted={pair} reason=no 16-bit storage" for pair in ("#a fallback=#x", "#x fallback=cast")],
            "cast",
        ),
    ],
)
def test_a_lesser_device_falls_to_the_next_tier(new_process, trace, monkeypatch, variable, misses, tier):
    monkeypatch.setenv(variable, "1")
    assert_same(multiply_add(new_gpu_engine(precision="native")), ROUNDED_ONCE)
    hit = f"[prec] key=K in=[f16,f16,f16] out=f16 tier={tier} source=jit"
    assert trace() == [*(f"[prec][miss] key=K {miss}" for miss in misses), hit]


def test_the_cpu_has_no_native_tier(trace):
    assert_same(multiply_add(exprc.CpuEngine(precision="native")), ROUNDED_ONCE)
    assert trace()[0] == "[prec][miss] key=K wanted=#a fallback=#x reason=no float16 arithmetic"


def test_strict_mode_falls_to_float32_and_only_then_fails(new_process, trace, new_engine, backend_name, tmp_path):
    exprc.load_registry(scanned(tmp_path, MULTIPLY_ADD))
    engine = new_engine(strict=True)
    assert_same(multiply_add(engine), ROUNDED_ONCE)
    reason = "no 16-bit storage" if backend_name == "kompute" else "no registry has it"
    assert trace() == [
        f"[prec][miss] key=K wanted=#x fallback=cast reason={reason}",
        "[prec] key=K in=[f16,f16,f16] out=f16 tier=cast source=registry",
    ]
    wide = [dsl.leaf(x.astype(np.float32)) for x in (A, B, C)]
    out = np.zeros((7, 70), np.float16)[::-1, 3:69:2]
    dsl.compute_into(engine, wide[0] * np.asarray(B.astype("bfloat16")) + wide[2], out)
    assert_same(out, (A.astype("f") * B.astype("bfloat16").astype("f") + C).astype(np.float16))
    with refused(RegistryMissError, "registry-miss", "x0 float32"):
        dsl.compute(engine, dsl.leaf(A) * B - C)
    assert engine.stats().compiles == 0


def test_a_scan_for_float16_builds_its_tiers(new_process, trace, tmp_path):
    exprc.load_registry(scanned(tmp_path, MULTIPLY_ADD, ("float16",)))
    for engine in (
        exprc.CpuEngine(strict=True),
        new_gpu_engine(strict=True),
        new_gpu_engine(strict=True, precision="native"),
    ):
        multiply_add(engine)
    assert [line.split()[-2:] for line in trace()] == [[f"tier={x}", "source=registry"] for x in ("#x", "#x", "#a")]


@pytest.mark.parametrize("count", [4, pytest.param(8, marks=sweep), pytest.param(20, marks=slow_on_every_engine)])
def test_random_programs_round_alike_in_the_cast_tier(engine, monkeypatch, count):
    monkeypatch.setattr(engine._backend, "missing_feature", lambda kernel: "a test")
    monkeypatch.setattr("tests.random_expressions.programs.DTYPES", ["float16"] * 4 + ["float32", "int8"])
    salt = f"cast {engine!r}"
    for_programs(count, PURE_MIXES, lambda program: checks.check_compute_into(program, engine), salt)
    for_programs(count, ["writes"], lambda program: checks.check_jit(program, engine), salt)


def test_bad_options(new_engine):
    with refused(ValueError, "bad-precision"):
        new_engine(precision="float16")
    with refused(ValueError, "bad-strict"):
        new_engine(strict="no")


PRODUCTS = {
    "ragged": (lambda a, b: a @ b, [(70, 45), (45, 131)]),
    "transposed": (lambda a, b: (a.T @ b.T).T, [(100, 65), (9, 100)]),
    "fused": (lambda a, b, c: ((a + 1) @ b + c) * 0.5, [(3, 20, 64), (64, 64), (64,)]),
    "deep": (lambda a, b: a @ b, [(8, 2100), (2100, 8)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_float16_products_use_cooperative_matrices_and_sum_in_float32(gpu, name):
    if not gpu._gpu.profile.matrix:
        (pytest.fail if os.environ.get("NEEDS_COOPERATIVE_MATRICES") else pytest.skip)("see `make test-new-mesa`")
    function, shapes = PRODUCTS[name]
    operands = [np.abs(whole(*shape)) for shape in shapes]
    expr = function(*(dsl.leaf(x.astype(np.float16)) for x in operands))
    assert "coopMatMulAdd" in (source := dsl.explain(gpu, expr).kernels[0].source)
    assert ("to_float16(element)" in source) == (name == "fused")  # a device's own conversion may truncate
    assert_equal(value(gpu, expr, dtype=np.float32), function(*operands))
    assert "coopMat" not in dsl.explain(gpu, function(*map(dsl.leaf, operands))).kernels[0].source
    assert "coopMat" not in dsl.explain(gpu, softmax(expr) @ expr.mT).kernels[-1].source
