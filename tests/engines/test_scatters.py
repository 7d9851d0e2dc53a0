"""Scatters that are large enough to run in parallel: `ufunc.at` in any order, and the DSL's in order."""

import numpy as np
import pytest

from exprc import CpuEngine, dsl, grad, jit
from exprc.codegen_spirv.limits.profiles import Limits
from tests.helpers import assert_close, assert_same, floats, value, whole
from tests.stacks import marked, sweep, sweep_on_gpus

LONG = 70_001  # enough for partial tables, and too long for one loop on a software GPU


@pytest.fixture
def engine(new_engine, backend_name):
    """The CPU gets threads to share its tables among, and a software GPU gets the shaders that a card would."""
    return CpuEngine(3) if backend_name == "cpu" else new_engine(limits=Limits(bindings=31, page_bytes=1 << 27))


def indices(length, *shape, skew=0.0):
    """Some are negative, and a share of `skew` are all the same."""
    random = np.random.default_rng([length, *shape])
    return np.where(random.random(shape) < skew, length // 2, random.integers(-length, length, shape))


def assert_at_agrees(engine, ufunc, table, key, terms):
    def function(table, key, terms):
        ufunc.at(table, key, terms)

    jitted, actual, expected = jit(function, engine=engine, fullgraph=True), table.copy("K"), table.copy("K")
    assert not jitted.explain(actual, key, terms).host_steps
    with np.errstate(invalid="ignore"):
        for _ in range(2):
            jitted(actual, key, terms), function(expected, key, terms)
    assert_same(actual, expected)


UPDATES = [
    *[(name, "float32") for name in ("add", "subtract", "multiply", "maximum", "minimum")],
    *[(name, "int64") for name in ("add", "multiply", "maximum", "bitwise_and", "bitwise_xor")],
    *[(name, "uint8") for name in ("subtract", "minimum", "bitwise_and", "bitwise_or")],
    *[(name, "bool") for name in ("add", "minimum", "logical_and", "logical_or", "logical_xor")],
]
IN_MAKE_TEST = [("add", "float32"), ("bitwise_and", "uint8")]


@pytest.mark.parametrize("update", marked(sweep, UPDATES, but=IN_MAKE_TEST), ids="-".join)
def test_ufunc_at_agrees_with_numpy(engine, update):
    """Few terms change anything, so that no element settles early. The last elements are not reached, and one is -0."""
    name, dtype = update
    random, ufunc = np.random.default_rng(0), getattr(np, name)
    usual = {"multiply": 1, "minimum": 99, "bitwise_and": -1, "logical_and": 1}.get(name, 0)
    rare = random.choice([-2, -1, 2, 4], LONG) if name == "multiply" else whole(LONG, dtype=int)  # They stay exact.
    terms = np.where(random.random(LONG) < 0.002, rare, usual).astype(dtype)
    table = np.append(whole(99, dtype=int), -0.0).astype(int if dtype == "uint8" else dtype).astype(dtype)
    if dtype == "float32":
        terms[5] = np.nan
    assert_at_agrees(engine, ufunc, table, random.integers(0, 90, LONG), terms)


LAYOUTS = {
    "one element": lambda: (whole(1), indices(1, LONG), whole(LONG)),
    "skewed": lambda: (whole(5000), indices(5000, LONG, skew=0.9), whole(LONG)),
    "large table": lambda: (whole(600_000), indices(600_000, LONG), 1),
    "short": lambda: (whole(5), indices(5, 3), whole(3)),
    "short rows": lambda: (whole(50, 3), indices(50, LONG), whole(LONG, 3)),
    "long rows": lambda: (whole(50, 40), indices(50, 5001), whole(5001, 40)),
    "columns": lambda: (whole(6, 50), (slice(None), indices(50, 9001)), whole(6, 9001)),
    "pairs": lambda: (whole(9, 7).T, (indices(7, 300, 1), indices(9, 200)), whole(200, 300).T),
    "one column": lambda: (whole(50, 3), (indices(50, LONG), 1), whole(LONG)),
    "everything": lambda: (whole(5), slice(None), whole(5)),
    "counted rows": lambda: (whole(300, 9), (np.arange(300)[:, None], indices(9, 300, 70)), whole(300, 70)),
}


@pytest.mark.parametrize("name", marked(sweep, list(LAYOUTS), but=["large table", "everything"]))
def test_add_at_agrees_with_numpy_in_any_layout(engine, name):
    assert_at_agrees(engine, np.add, *LAYOUTS[name]())


@sweep_on_gpus
@pytest.mark.parametrize("name", marked(sweep, ["skewed", "short rows", "pairs"], but=["skewed"]))
def test_general_variants_serve_partial_tables(new_engine, only_general, name):
    assert_at_agrees(only_general(new_engine()), np.add, *LAYOUTS[name]())


@sweep
@pytest.mark.parametrize("dtype", ["complex64", "float16"])
def test_add_at_takes_complex_and_narrow_floats(engine, dtype):
    terms = (whole(9001) * (1 + 2j if dtype == "complex64" else 1)).astype(dtype)
    assert_at_agrees(engine, np.add, np.ones(500, dtype), indices(500, 9001), terms)


@sweep
def test_a_table_with_gaps_is_written_only_at_its_own_elements(engine):
    memory, key, terms = whole(40, 2), indices(40, LONG), whole(LONG)
    expected = memory.copy()
    np.add.at(expected[::-1, 1], key, terms)
    jit(lambda table, key, terms: np.add.at(table, key, terms), engine=engine)(memory[::-1, 1], key, terms)
    assert_same(memory, expected)


@sweep_on_gpus
@pytest.mark.parametrize("is_local", [False, True])
def test_an_index_out_of_range_raises_numpys_error_and_writes_nothing(engine, is_local):
    def function(table, key):
        table = table * 2 if is_local else table
        np.maximum.at(table, key, 50)
        return table[:2] + 1

    jitted, table, key = jit(function, engine=engine), whole(10), indices(10, LONG)
    jitted(table.copy(), key)
    key[-1] = 10
    with pytest.raises(IndexError, match="index 10 is out of bounds"):
        jitted(table, key)
    assert_same(table, whole(10))


@pytest.mark.parametrize(
    ("name", "table", "terms"),
    [("maximum", "int8", "int64"), ("logical_or", "int32", "int32"), ("add", "int32", "float64")],
)
def test_terms_that_cannot_be_converted_first_are_left_to_numpy(name, table, terms):
    def function(table, terms):
        getattr(np, name).at(table, [0, 0, 1], terms)
        return table

    table, terms = np.array([1, 5, 3], table), np.array([300.5, 2.5, 0]).astype(terms)
    assert_same(jit(function)(table.copy(), terms), function(table, terms))


@pytest.mark.parametrize("shape", marked(sweep, [(100,), (600_000,), (100, 3), (3000, 64)], [(100,)]), ids=str)
def test_no_bit_depends_on_the_threads(shape):
    def function(table, key, terms):
        table = table.copy()
        np.add.at(table, key, terms)
        return table

    arguments = floats(*shape), indices(shape[0], LONG, skew=0.5), floats(LONG, *shape[1:])
    first, *others = (jit(function, engine=CpuEngine(threads))(*arguments) for threads in (1, 2, 5))
    assert_close(first, function(*[x.astype("d") if x.dtype.kind == "f" else x for x in arguments]), 1e-2)
    for other in others:
        assert_same(other, first)


@pytest.mark.parametrize(
    "shape", marked(sweep, [(100,), (600_000,), (100, 3), (3000, 64)], [(100,), (3000, 64)]), ids=str
)
def test_the_dsls_scatters_keep_the_order_of_their_indices(engine, shape):
    """Rounding makes each sum depend on its order, which in NumPy is that of the indices."""
    count = LONG if len(shape) == 1 else 10_001
    table, key, terms = floats(*shape), indices(shape[0], count, skew=0.3), floats(count, *shape[1:])
    added, replaced = table.copy(), table.copy()
    np.add.at(added, key, terms)
    _, from_the_end = np.unique(key[::-1] % shape[0], return_index=True)
    replaced[key[::-1][from_the_end]] = terms[::-1][from_the_end]
    assert_same(value(engine, dsl.scatter_add(table, key, terms)), added)
    assert_same(value(engine, dsl.scatter(table, key, terms)), replaced)


@sweep_on_gpus
def test_indices_that_count_along_an_axis_need_no_order(engine):
    def one_hot(labels, rows):
        table = np.zeros((rows, 5), np.float32)
        table[np.arange(rows), labels] = labels
        return table

    labels, jitted = indices(5, 700), jit(one_hot, engine=engine, fullgraph=True)
    assert_same(jitted(labels, 700), one_hot(labels, 700))
    assert "scatter  1 × 700" in str(jitted.explain(labels, 700))
    # One row is broadcast against all the labels, so the last that reaches each column wins.
    assert jitted(labels, 1).tolist() == [[labels[labels % 5 == column][-1] for column in range(5)]]


@pytest.mark.parametrize("name", marked(sweep, ["add", "subtract", "multiply", "maximum", "minimum"], ["add"]))
def test_gradients(engine, name):
    def function(table, terms):
        table = table * 1
        getattr(np, name).at(table, np.array([0, 2, 0, 0, 2, 3]), terms)
        return (table**2).sum()

    table, terms = floats(5), floats(6, seed=1)
    both, steps = np.append(table, terms).astype("d"), np.eye(11) * 1e-6
    slopes = [(function(*np.split(both + x, [5])) - function(*np.split(both - x, [5]))) / 2e-6 for x in steps]
    assert_close(np.append(*jit(grad(function, (0, 1)), engine=engine, fullgraph=True)(table, terms)), slopes)


@sweep
def test_gradients_at_ties_and_zeros(engine):
    def total(terms, ufunc):
        table = np.ones(3, np.float32)
        ufunc.at(table, np.array([0, 0, 1, 1, 1, 2]), terms)
        return table.sum()

    terms = np.array([0, 3, 0, 0, 1, 1], np.float32)
    assert_close(jit(grad(total), engine=engine)(terms, np.multiply), [3, 0, 0, 0, 0, 1])
    assert_close(jit(grad(total), engine=engine)(terms, np.minimum), [1, 0, 0.5, 0.5, 0, 0.5])
