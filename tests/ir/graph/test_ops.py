"""Every row of the op table, in every dtype that it takes and on every target, against NumPy."""

import itertools
import math

import numpy as np
import pytest

from exprc import CpuEngine, dsl
from exprc.array.expr import Expr
from exprc.array.numpy_api.dispatch import all_formulas
from exprc.array.operands import operand_of
from exprc.errors import DTypeError
from exprc.ir.builders.elementwise import apply
from exprc.ir.graph.dtypes import FLOAT64, NUMPYS_OWN
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op import no_gradient
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.graph.interpreter import interpret
from exprc.ir.graph.nodes import topological
from tests.ir.graph.references import function_of
from tests.random_expressions.memory import Placed
from tests.stacks import (
    OLDER_CPUS,
    flushes_subnormals,
    has_float64,
    marked,
    slow_on_gpus,
    slow_on_older_cpus,
    sweep,
    sweep_on_gpus,
    sweep_on_older_cpus,
)

DTYPES = [dtype.numpy for dtype in NUMPYS_OWN]
# NumPy's own result for a tie between zeros of either sign depends on the CPU.
OPEN_ZERO_SIGN = ("maximum", "minimum", "fmax", "fmin")


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        positive = [0, 0.5, 1, 1.5, 2, 2.5, 3, 0.1, info.smallest_subnormal, info.tiny, info.max, 1 / info.eps, np.inf]
        return np.array([*positive, *(-float(x) for x in positive), np.nan], dtype)
    info = np.iinfo(dtype)
    near = [0, 1, 2, 3, 7, -1, -2, -7, info.bits - 1, info.bits, info.bits + 1, 2**24 + 1, 2**52, 2**53 + 1]
    return np.array(
        [x for x in (*near, info.min, info.min + 1, info.max - 1, info.max) if info.min <= x <= info.max], dtype
    )


def random_values(numbers, dtype, domain):
    """Half from the domain, and half with any bits."""
    if dtype.kind == "b":
        return numbers.random(402) < 0.5
    inside = numbers.uniform(max(domain[0], 0) if dtype.kind == "u" else domain[0], domain[1], 201)
    anything = numbers.integers(0, 256, 201 * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind == "f":  # C's fmax and pow treat a signalling NaN differently, which we don't promise
        anything[np.isnan(anything)] = np.nan
    return np.concatenate([inside.astype(dtype if dtype.kind == "f" else np.int64).astype(dtype), anything])


def operands_for(name, dtypes):
    numbers = np.random.default_rng(0)
    special = np.meshgrid(*map(special_values, dtypes))
    operands = [
        np.concatenate([grid.ravel(), random_values(numbers, dtype, OPS[name].domain)])
        for grid, dtype in zip(special, dtypes, strict=True)
    ]
    if name == "power" and np.result_type(*dtypes).kind == "i":
        operands[1] = np.maximum(operands[1], operands[1].dtype.type(0))
    return operands


def reference(name, operands):
    """NumPy's result, except that float16 is computed in float32. It raises TypeError where NumPy does."""
    function = function_of(name)
    result = function(*operands)
    if result.dtype.kind != "f" or (OPS[name].exact and result.dtype != np.float16):
        return result
    working = np.promote_types(result.dtype, np.float32)
    operands = [np.asarray(x).astype(working) for x in operands]
    return function(*(x if OPS[name].exact else x.astype(np.float64) for x in operands)).astype(result.dtype)


def is_subnormal(x):
    x = np.asarray(x)
    return x.dtype.char in "fd" and (x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)


def assert_matches(name, actual, expected, operands, flushes=False):
    """On a GPU that flushes subnormals, what meets one is unspecified."""
    actual = np.asarray(actual)
    label = f"{name}{[getattr(x, 'dtype', x) for x in operands]}"
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if expected.dtype.kind == "c":
        for part in (np.real, np.imag):
            assert_matches(name, part(actual), part(expected), operands, flushes)
        return
    right = actual == expected
    if expected.dtype.kind == "f":
        if name in OPS and not OPS[name].exact:
            right |= np.abs(actual - expected) <= OPS[name].ulps * np.spacing(np.abs(expected))
        if name not in OPEN_ZERO_SIGN:
            right &= np.signbit(actual) == np.signbit(expected)
        right |= np.isnan(actual) & np.isnan(expected)
    on_the_way = [np.fmod(*operands)] if flushes and name in ("remainder", "floor_divide") else []
    for x in (*operands, *on_the_way, expected) * flushes:
        right |= is_subnormal(x)
    shown = [np.broadcast_to(x, right.shape)[~right][:4] for x in (*operands, actual, expected)]
    assert right.all(), f"{label}: the operands, our result and NumPy's are {shown}"


def computes_in_float64(node):
    """By NumPy's rules, so does a comparison of int32 with a float."""
    operations = [each.typed for each in topological([node]) if each.operands or each.typed.is_input]
    return any(FLOAT64 in (typed.type.dtype, *typed.operand_dtypes) for typed in operations)


def check(engine, cases):
    """Each case is an op's name and its operands. Gives the number that NumPy accepts; we must refuse the rest."""
    accepted = []
    for name, operands in cases:
        placed = [operand_of(Placed(x).array if isinstance(x, np.ndarray) else x) for x in operands]
        try:
            expected = reference(name, operands)
        except (TypeError, OverflowError) as error:
            with pytest.raises(DTypeError if isinstance(error, TypeError) else OverflowError):
                apply(name, *placed)
        else:
            accepted.append((name, apply(name, *placed), expected, operands))
    if not has_float64(engine):
        accepted = [case for case in accepted if not computes_in_float64(case[1])]
    nodes = [node for _, node, _, _ in accepted]
    results = interpret(nodes) if engine is None else dsl.compute(engine, tuple(map(Expr, nodes)))
    flushes = flushes_subnormals(engine)
    for (name, _, expected, operands), actual in zip(accepted, results, strict=True):
        assert_matches(name, actual, expected, operands, flushes)
    return len(accepted)


def in_every_dtype(name, dtypes=DTYPES):
    dtypes = [np.dtype("uint64")] if name == "random_bits" else dtypes
    return [(name, operands_for(name, [dtype] * OPS[name].arity)) for dtype in dtypes]


@slow_on_older_cpus
@sweep_on_gpus
@pytest.mark.parametrize("name", OPS)
def test_an_op_agrees_with_numpy(target_engine, name):
    assert check(target_engine, in_every_dtype(name))


def with_one_integer(name, others, turn):
    """The ops take turns at the integers."""
    integers = [dtype for dtype in DTYPES if dtype.kind in "iu"]
    integer = integers[(list(OPS).index(name) + turn) % len(integers)]
    return in_every_dtype(name, [*map(np.dtype, others), integer])


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("target", OLDER_CPUS)
def test_an_op_agrees_with_numpy_on_older_cpus(target, name):
    """This has the two floats that arithmetic is done in."""
    assert check(CpuEngine(target=target), with_one_integer(name, ["f4", "f8"], OLDER_CPUS.index(target)))


@pytest.mark.parametrize("name", OPS)
def test_an_op_agrees_with_numpy_on_the_gpu(vulkan, name):
    assert check(vulkan, with_one_integer(name, ["bool", "f2", "f4", "f8"], len(OLDER_CPUS)))


@pytest.mark.parametrize("name", OPS)
def test_the_interpreter_agrees_with_numpy(name):
    assert check(None, in_every_dtype(name))


ON_SCALARS = [name for name, op in OPS.items() if op.arity == 1 or name in ("floor_divide", "power")]


@pytest.mark.parametrize("name", marked(slow_on_gpus, ON_SCALARS, but=["exp", "sin", "rint", "floor_divide"]))
@pytest.mark.parametrize("dtypes", [["float32"], pytest.param(["int32", "float64"], marks=sweep)], ids="+".join)
def test_a_value_that_is_the_same_in_every_lane_has_the_same_bits(engine, name, dtypes):
    """The CPU computes such a value as a scalar, by other instructions."""
    for dtype in map(np.dtype, ["int32"] if name == "invert" else dtypes):
        operands = operands_for(name, [dtype] * OPS[name].arity)
        result = Expr(apply(name, *map(operand_of, operands)))
        if computes_in_float64(result._node) and not has_float64(engine):
            continue
        along_lanes = np.asarray(dsl.compute(engine, result))
        across_lanes = np.asarray(dsl.compute(engine, result[:, None].broadcast_to(len(result), 64)))
        assert_matches("scalar", across_lanes[:, 0], along_lanes, operands)


def cast_reference(x, dtype):
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    info = np.iinfo(dtype)
    return np.array([0 if math.isnan(v) else int(min(max(v, info.min), info.max)) for v in x.tolist()], dtype)


@pytest.mark.parametrize(
    "source", marked(sweep_on_older_cpus, DTYPES, but=[np.dtype("f2"), np.dtype("f4"), np.dtype("u8")]), ids=str
)
def test_casts_agree_with_numpy_and_floats_saturate(target_engine, source):
    (x,) = operands_for("positive", [source])
    edges = np.array([2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)] + [2049, 2051, 65520, 2.0**-25])
    if source.kind == "f":
        edges = np.concatenate([edges, -edges, edges - 1, -edges - 1]).astype(source)
        x = np.concatenate([x, edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)], dtype=source)
    elif source.itemsize == 8:  # rounding through float64 would get these wrong
        x = np.concatenate([x, np.array([2**60 + 2**36 + 1, 2**62 + 3 * 2**38 - 1], source)])
    dtypes = [
        y for y in DTYPES if has_float64(target_engine) or "d" not in source.char + y.char or source.kind == y.kind
    ]
    casts = [dsl.leaf(Placed(x).array).astype(dtype) for dtype in dtypes]
    for results in (dsl.compute(target_engine, casts), interpret([cast._node for cast in casts])):
        for dtype, actual in zip(dtypes, results, strict=True):
            assert_matches("astype", actual, cast_reference(x, dtype), [x], flushes_subnormals(target_engine))


@pytest.mark.parametrize(
    "name", marked(sweep, ["add", "divide", "less", "right_shift", "logical_and"], ["add", "less"])
)
def test_mixed_dtypes_promote_as_in_numpy(engine, name):
    assert check(engine, [(name, operands_for(name, pair)) for pair in itertools.combinations(DTYPES, 2)])


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.arity == 2 and hasattr(np, name)])
def test_every_pair_of_dtypes_and_python_numbers_gives_numpys_dtype(name):
    operands = [*(np.ones(3, dtype) for dtype in DTYPES), True, 1, 1.0]
    pairs = [pair for pair in itertools.product(operands, repeat=2) if any(type(x) is np.ndarray for x in pair)]
    assert check(None, [(name, pair) for pair in pairs])


@pytest.mark.parametrize(
    "name", marked(sweep, ["subtract", "divide", "maximum", "greater", "equal"], but=["subtract", "greater"])
)
def test_python_numbers_take_the_arrays_dtype(engine, name):
    arrays = [operands_for("positive", [dtype])[0] for dtype in DTYPES if dtype != np.float16]
    for number in (3, -1, 300, 2**31, 2**53 + 1, 2**63 + 1, 0.1, -0.0, math.nan):
        assert check(engine, [(name, (x, number)) for x in arrays])


def test_signed_and_unsigned_integers_compare_exactly(target_engine):
    pairs = [(np.dtype(a), np.dtype(b)) for a, b in (("int64", "uint64"), ("uint64", "int64"), ("int8", "uint64"))]
    assert check(target_engine, [(name, operands_for(name, pair)) for name in COMPARISONS for pair in pairs])


def test_narrow_integers_divide_exactly_for_every_pair(target_engine):
    every = np.arange(256, dtype=np.uint8)
    operands = [[x.ravel().view(dtype) for x in np.meshgrid(every, every)] for dtype in (np.int8, np.uint8)]
    assert check(target_engine, [(name, pair) for name in ("floor_divide", "remainder") for pair in operands])


def test_no_ufunc_has_both_a_row_and_a_formula():
    """The row would hide the formula."""
    assert [x for x in all_formulas() if isinstance(x, np.ufunc) and x.__name__ in OPS] == []


def test_every_step_function_is_marked_as_one_that_jumps():
    steps = {name for name, op in OPS.items() if op.derivative is no_gradient}
    assert steps and [name for name in steps if not OPS[name].jumps] == []
