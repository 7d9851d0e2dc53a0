"""Each of Python's constructs means under `jit` what it means without."""

import contextlib
import functools
import types

import numpy as np
import pytest

from tests.helpers import assert_agrees, floats

X = floats(3, 4)


class Base:
    def __init__(self):
        self.__gain, self.shift, self.log = 2.0, np.ones(4, np.float32), []

    def apply(self, x):
        return x * self.__gain

    @classmethod
    def name_length(cls):
        return len(cls.__name__)


class Derived(Base):
    def __init__(self):
        super().__init__()
        self.__gain = 5.0

    def apply(self, x):
        self.__latest = super().apply(x) + self.__gain
        return self.__latest * super().name_length()

    @property
    def offset(self):
        self.log.append("read")
        return self.shift * 2

    @offset.setter
    def offset(self, value):
        self.shift = value / 4

    @functools.cached_property
    def doubled(self):
        return self.shift * 2


class Proxy:
    def __init__(self, **values):
        vars(self)["values"] = values

    def __getattr__(self, name):
        if name.startswith("_") or name not in self.values:
            raise AttributeError(name)
        return self.values[name]

    def __setattr__(self, name, value):
        self.values[name] = value * 2


class Interval:
    __array_ufunc__ = None

    def __init__(self, low, high):
        self.low, self.high = low, high

    def __add__(self, other):
        return Interval(self.low + other.low, self.high + other.high)

    def __rmul__(self, factor):
        return Interval(factor * self.low, factor * self.high)

    def __neg__(self):
        return Interval(-self.high, -self.low)

    def __getitem__(self, key):
        return Interval(self.low[key], self.high[key])

    def __iter__(self):
        return iter((self.low, self.high))

    def __len__(self):
        return 2


class Doubling:
    def __init__(self, model):
        self.model = model

    def __enter__(self):
        self.before, self.model.shift = self.model.shift, self.model.shift * 2
        return self.model

    def __exit__(self, *error):
        self.model.shift = self.before


def test_super_and_private_names(engine):
    changes = [lambda model, x, name=name: setattr(model, name, 7.0) for name in ("_Base__gain", "_Derived__gain")]
    assert_agrees(Derived.apply, Derived(), X, level="replay", engine=engine, changes=changes)


def test_a_property_runs_on_each_read_and_store(engine):
    def function(x, model):
        model.offset = x[0] + model.offset
        return x * model.offset

    assert_agrees(function, X, Derived(), level="replay", engine=engine)


def test_a_cached_property(engine):
    changes = [lambda x, model: model.shift.fill(3), lambda x, model: delattr(model, "doubled")]
    assert_agrees(lambda x, model: x + model.doubled, X, Derived(), level="replay", engine=engine, changes=changes)


def test_getattr_and_setattr_of_a_class(engine):
    def function(x, proxy):
        proxy.latest = x * proxy.gain
        return proxy.latest + getattr(proxy, "bias", 1)

    changes = [lambda x, proxy: proxy.values.update(gain=3.0), lambda x, proxy: proxy.values.update(bias=2.0)]
    assert_agrees(function, X, Proxy(gain=2.0), level="replay", engine=engine, changes=changes)


def operators(x):
    low, high = interval = (x * -(Interval(x - 1, x + 1) + Interval(x, x)))[1:]
    return high - low, len(interval), interval


def context_manager(x):
    with Doubling(Derived()) as model:
        y = x + model.shift
    return y * model.shift


def running_totals(rows):
    total = 0
    for row in rows:
        total = total + row
        yield total


def generators(x):
    first, *rest = running_totals(row * 2 for row in x)
    return first + sum(rest)


def generator_sees_later_writes(x):
    rows = running_totals(x)
    first = next(rows)
    x[1] = first * 2
    return next(rows)


def comprehension_scopes(x):
    row = x[0]
    rows = [row * 2 for row in x]
    table = {number: [row + other for other in rows] for number, row in enumerate(rows)}
    sums = [last := row.sum() for row in x]
    return row, table, sums, last


def late_binding(x):
    scalers = [lambda: x * factor for factor in (1, 2, 3)]  # noqa: B023
    x = x + 1
    return [scale() for scale in scalers]


def unpacking(x):
    def combine(a, /, b, *others, scale=2, **named):
        return (a + b + sum(others)) * scale + named["extra"]

    return combine(*x, extra=x[0], scale=3)


def recursion(x):
    return x[0] if len(x) == 1 else x[0] - recursion(x[1:])


def type_tests(x):
    y, total = x * 2, x.sum()
    return (
        (type(y), type(total), y.__class__, isinstance(y, np.ndarray), isinstance(total, np.floating)),
        (isinstance(total, np.ndarray), hasattr(y, "strides"), hasattr(y, "_expr"), callable(y), y is x),
    )


def builtins(x):
    pairs = zip(reversed(x), map(np.tanh, x), strict=True)
    return functools.reduce(np.add, [a * b for a, b in pairs]), abs(x), divmod(x, 2), pow(x, 2)


@pytest.mark.parametrize(
    "function",
    [
        operators,
        context_manager,
        generators,
        generator_sees_later_writes,
        comprehension_scopes,
        late_binding,
        unpacking,
        recursion,
        type_tests,
        builtins,
    ],
)
def test_a_construct_replays(engine, function):
    assert_agrees(function, X, level="replay", engine=engine)


def evaluated(x):
    y = x * 2  # noqa: F841
    return eval("(y + x, type(y))")


def from_locals(x):
    y = x * 2
    return dict(locals()), y


@contextlib.contextmanager
def shifted(x):
    x += 1
    yield x * 2
    x -= 2


def generator_as_context(x):
    with shifted(x) as y:
        z = y + x
    return z + x


def matching(x):
    match types.SimpleNamespace(y=x * 2, total=x.sum()):
        case types.SimpleNamespace(y=np.ndarray(shape=(3, _)) as y, total=np.float32() as total):
            return y + total


def local_class(x):
    class Holder:
        y = x * 2

    return Holder.y + 1, type(vars(Holder)["y"])


@pytest.mark.parametrize("function", [evaluated, from_locals, generator_as_context, matching, local_class])
def test_a_construct_that_the_tracer_cannot_follow_reruns(engine, function):
    assert_agrees(function, X, level="rerun", engine=engine)
