"""A call that NumPy refuses is refused under `jit` too, though exprc's formula for the function might take it."""

import itertools
import warnings

import numpy as np
import pytest

from exprc import jit
from exprc.array.numpy_api import dispatch
from exprc.array.numpy_api.dispatch import all_formulas
from exprc.ir.graph.elementwise.op_table import OPS

pytestmark = pytest.mark.filterwarnings("ignore")


def array(dtype, *shape):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) % 3).astype(dtype)


def method(name):
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


KNOWN = [*all_formulas(), *(getattr(np, name) for name in OPS if isinstance(getattr(np, name, None), np.ufunc))]
UFUNCS = [function for function in KNOWN if isinstance(function, np.ufunc)]
FUNCTIONS = {
    **{function.__name__: function for function in KNOWN if function not in UFUNCS},
    **{f"{ufunc.__name__}.reduce": ufunc.reduce for ufunc in dispatch.REDUCTIONS},
    **{f"ndarray.{name}": method(name) for name in ("any", "argmax", "astype", "clip", "fill", "max", "round", "var")},
    "add.accumulate": np.add.accumulate,
}
ODD_ARGUMENTS = [True, 1, None, "x", [1, 2], array("i8", 3), array("f4", 3), array("?", 3)]


def accepted_only_by_jit(function, calls):
    """Those of the calls for which NumPy raises, and `jit` gives a result or another type of exception."""
    refusals, accepted = 0, []
    for args, kwargs in calls:
        try:
            function(*[np.copy(x) if isinstance(x, np.ndarray) else x for x in args], **kwargs)
        except Exception as expected:
            refusals += 1
            try:
                jit(lambda *args, **kwargs: function(*args, **kwargs))(*args, **kwargs)
            except type(expected):
                continue
            accepted.append((args, kwargs))
    assert refusals
    return accepted


def odd_calls():
    for x in (array("?", 3), array("f4", 3), array("f4", 3, 3)):
        yield (x,), {}
        yield (x,), {"out": array("f4", 3)}
        yield (x,), {"out": array("i8", 3)}
        for argument in ODD_ARGUMENTS:
            yield (x, argument), {}
            yield (x, 1, argument), {}


def test_functions_refuse_what_numpy_refuses():
    accepted = {name: accepted_only_by_jit(function, odd_calls()) for name, function in FUNCTIONS.items()}
    assert {name: calls for name, calls in accepted.items() if calls} == {}


def test_ufuncs_refuse_what_numpy_refuses():
    operands = [array("?", 3), array("u1", 3), array("f4", 3), array("f4", 2), -1, 300]
    pairs = [pair for pair in itertools.product(operands, repeat=2) if any(map(np.ndim, pair))]
    calls = [(args, {}) for args in (*pairs, *zip(operands[:3]))]
    accepted = {ufunc.__name__: accepted_only_by_jit(ufunc, calls) for ufunc in UFUNCS}
    assert {name: calls for name, calls in accepted.items() if calls} == {}


def test_a_number_that_is_a_parameter_is_still_weak_when_numpy_is_asked():
    clip = jit(lambda x, top: np.clip(x, 0, top, out=x), fullgraph=True)
    for top in (2, 1, 0):
        x = array("u1", 6)
        assert clip.explain(x, top).host_steps == ()
        assert clip(x, top).tolist() == np.minimum(array("u1", 6), top).tolist()


@pytest.mark.parametrize("function", [np.var, np.nanstd, np.cov])
def test_asking_numpy_gives_no_warning_of_its_own(function):
    x = array("f8", 3, 50)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = jit(lambda x: function(x, ddof=7), fullgraph=True)(x)
    assert caught == []
    np.testing.assert_allclose(result, function(x, ddof=7), rtol=1e-12)
