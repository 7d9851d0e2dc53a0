"""The math functions' worst errors through whole kernels. `make stress` tries every float32, and prints them."""

import numpy as np
import pytest

from exprc import CpuEngine, dsl, jit
from exprc.array.expr import BUILDER
from exprc.array.protocol import builds
from exprc.codegen_cpu.targets import host_targets
from exprc.ir.graph.elementwise.op_table import OPS
from tests.codegen_cpu.math.harness import binary_samples, reference, ulp_errors, unary_samples
from tests.ir.graph.references import SPECIAL
from tests.ir.graph.test_ops import is_subnormal
from tests.stacks import flushes_subnormals, sweep_on_gpus, sweep_on_older_cpus

BLOCK = 1 << 16


@builds
def op(name, *operands):
    return BUILDER.op(name, *operands)


def worst_error(name, arguments, results, skipped=False):
    if arguments[0].dtype == np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("Windows and Apple Silicon lack the wider long double that the float64 reference needs")
    errors = np.where(skipped, 0, ulp_errors(results, reference(name, *arguments)))
    assert errors.max() <= OPS[name].ulps, [x[errors.argmax()] for x in arguments]
    return errors.max()


def check_samples(engine, name, arguments):
    results = jit(lambda *operands: op(name, *operands), engine=engine, fullgraph=True)(*arguments)
    met = []
    if flushes_subnormals(engine):
        with np.errstate(over="ignore"):
            met = [*arguments, reference(name, *arguments).astype(arguments[0].dtype)]
    worst_error(name, arguments, results, np.any([*map(is_subnormal, met)], 0))


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=[pytest.mark.float64, sweep_on_older_cpus])]
)
@pytest.mark.parametrize(
    "name", [name for name, x in OPS.items() if x.expansion and not x.exact and name not in SPECIAL]
)
def test_composite_functions_are_within_three_ulp(target_engine, name, dtype):
    dtype = np.dtype(dtype).type
    arguments = [unary_samples(dtype, 10_000)] if OPS[name].arity == 1 else [*binary_samples(dtype, 5000)]
    if len(arguments) == 2:
        arguments = np.hstack([arguments, np.random.default_rng(0).uniform(-2, 2, (2, 50_000)).astype(dtype)])
    check_samples(target_engine, name, arguments)


@sweep_on_older_cpus
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=[pytest.mark.float64, sweep_on_gpus])])
@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_are_within_their_bound(target_engine, name, count, dtype):
    """Their reference is slow, so there are fewer samples. The added ones run along the tails."""
    tails = np.random.default_rng(0).uniform(-40, 40, 2 * count).astype(dtype)
    check_samples(target_engine, name, [np.concatenate([unary_samples(np.dtype(dtype).type, count), tails])])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, x in OPS.items() if x.arity == 1 and not x.exact])
def test_every_float32_is_within_its_bound(name, record_property):
    """The float64 function, which is tested apart, finds each block's worst argument. The reference then judges it."""

    def suspicions(x, *results):
        exact = op(name, x.astype(np.float64))
        unit = dsl.exp2(-dsl.floor(dsl.log2(abs(exact).astype(np.float32).clip(2.0**-126, 2.0**126))))
        return tuple([suspicion(result, exact, unit) for result in results])

    def suspicion(result, exact, unit):
        agrees = (result == exact.astype(np.float32)) & (np.signbit(result) == np.signbit(exact))
        error = np.where(
            agrees | np.isnan(result) & np.isnan(exact), 0, np.where(result == exact, 1, abs(result - exact) * unit)
        )
        return np.where(np.isnan(error), np.inf, error).astype(np.float32)

    functions = [
        jit(lambda x: op(name, x), engine=CpuEngine(1, target.name), fullgraph=True) for target in host_targets()
    ]
    judge = jit(suspicions, engine=CpuEngine(1), fullgraph=True)
    bits, suspects = np.arange(BLOCK, dtype=np.uint32), []
    for start in range(0, 2**32, BLOCK):
        x = (bits + start).view(np.float32)
        suspects += [x[errors.argmax()] for errors in judge(x, *[function(x) for function in functions])]
    x = np.array(suspects)
    worst = [f"{worst_error(name, [x], function(x)):.2f}" for function in functions]
    record_property("figure", f"{name}: {', '.join(worst)} ULP on {', '.join(x.name for x in host_targets())}")
