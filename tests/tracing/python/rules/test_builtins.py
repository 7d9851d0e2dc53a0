"""Python's built-in functions and containers do under the tracer exactly what they do without it."""

import abc
import collections
import itertools
import sys
import time

import numpy as np
import pytest

from exprc import jit
from tests.helpers import assert_agrees, assert_same, assert_twins_agree, call_at, floats

X = floats(3)


def extends_by_a_recurrence(x):
    powers = [x]
    powers.extend(powers[-1] * x for _ in range(3))
    return powers


def extends_without_repeats(x):
    seen = []
    seen.extend(axis for axis in (0, 1, 0, 1) if axis not in seen)
    return x * len(seen)


def numbers_its_keys(x):
    places = {}
    places.update((key, len(places)) for key in "abc")
    return x * places["c"]


def accumulates_a_list_backwards(x):
    totals = [x, x * 2, x * 3]
    for place, total in zip((1, 0), reversed(totals), strict=False):
        totals[place] = totals[place] + total
    return totals


def accumulates_an_array_backwards(x):
    x = x.copy()
    for place, total in zip((1, 0), reversed(x), strict=False):
        x[place] += total
    return x


def reverses_a_dict(x):
    return [x * value for _, value in reversed({"a": 1, "b": 2}.items())]


def ranks_each_item_in_its_turn(x):
    def steps(state):
        for number in range(3):
            state["size"] = number
            yield number, state

    return x * max(steps({}), key=lambda step: step[1]["size"])[0]


def takes_a_star_after_the_keywords(x):
    items = [1, 2, 3]
    return x * (lambda *rest, last: sum(rest) + last)(*items, last=items.pop())


def unpacks_after_an_earlier_store(x):
    pair = [1, 2]
    pair[0], (first, _) = 9, pair
    return x * first


def squares_booleans(x):
    return (x > 0) ** 2 * 100


def adds_a_field_of_a_record(x):
    return x + sys.float_info.epsilon


@pytest.mark.parametrize(
    "function",
    [
        extends_by_a_recurrence,
        extends_without_repeats,
        numbers_its_keys,
        accumulates_a_list_backwards,
        accumulates_an_array_backwards,
        reverses_a_dict,
        ranks_each_item_in_its_turn,
        takes_a_star_after_the_keywords,
        unpacks_after_an_earlier_store,
        squares_booleans,
        adds_a_field_of_a_record,
    ],
)
def test_what_replays(function):
    assert_agrees(function, X, level="replay")


class Settings(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Lenient(dict):
    __getitem__ = dict.get


class Scaled(dict):
    def __getitem__(self, key):
        return 100 * super().__getitem__(key)


class Measured(tuple):
    unit = 1.0

    def __new__(cls, value, unit):
        made = super().__new__(cls, (value,))
        made.unit = unit
        return made


def stores_through_an_attribute(x):
    settings = Settings(rate=1.0)
    settings.rate = 2.0
    return x * settings["rate"]


def adds_an_array_to_a_list(x):
    total = [1.0, 2.0, 3.0]
    total += x
    return total


def changes_what_an_exception_holds(x):
    found = [x * 2]
    try:
        raise ValueError(found)
    except ValueError as error:
        error.args[0].append(1)
    return found


@pytest.mark.parametrize(
    "function",
    [
        stores_through_an_attribute,
        adds_an_array_to_a_list,
        changes_what_an_exception_holds,
        lambda x: x * (Lenient()["absent"] or 2),
        lambda x: x * dict(Scaled(gain=2.0))["gain"],
        lambda x: Measured(x * 2, 1000.0).unit * x,
    ],
)
def test_what_reruns(function):
    assert_agrees(function, X, level="rerun")


def test_a_tuple_keeps_its_attributes():
    assert jit(lambda x: Measured(x * 2, 1000.0))(X).unit == 1000
    assert_twins_agree(lambda: (lambda x, m: x * m[0] * m.unit, X.copy(), Measured(2.0, 10.0)), level="replay")


def test_a_record_from_c_code_is_read_on_every_call():
    seconds = jit(lambda x, moment: x * moment.tm_sec)
    for second in range(3):
        assert_same(seconds(X, time.gmtime(second)), X * second)


def test_a_class_that_is_registered_later():
    class Kind(abc.ABC):  # noqa: B024
        pass

    class Thing:
        pass

    scale = jit(lambda x, thing: x * (2 if isinstance(thing, Kind) else 3))
    scale(X, Thing())
    assert_same(call_at("replay", scale, X, Thing()), X * 3)
    Kind.register(Thing)
    assert_same(scale(X, Thing()), X * 2)


def test_equal_values_that_are_not_the_same():
    count = jit(lambda x, step: x * int(step.astype(int)))
    for step, number in [(np.timedelta64(1, "m"), 1)] * 3 + [(np.timedelta64(60, "s"), 60)]:
        assert_same(count(X, step), X * number)
    key, other = float("nan"), float("nan")
    table, look_up = {key: 2}, jit(lambda x, table, key: x * table.get(key, 7))
    for given, number in ((key, 2), (key, 2), (other, 7)):
        assert_same(look_up(X, table, given), X * number)


def test_a_class_is_formatted_on_every_call():
    class Options:
        rate = 1

    describe = jit(lambda: "{.rate}".format(Options))  # noqa: UP032
    for Options.rate in range(3):
        assert describe() == str(Options.rate)


def test_a_delegating_generator_passes_on_values_in_both_directions():
    def inner(x):
        sent = yield x * 2
        return sent + 1

    @jit
    def outer(x):
        yield (yield from inner(x))

    for _ in range(2):
        steps = outer(X)
        assert_same(next(steps), X * 2)
        assert steps.send(7) == 8


def defines_a_class_around_a_later_variable(x):
    class Holder:
        def __next__(self):
            return y

    y = x * 2
    return Holder()


@pytest.mark.parametrize(
    "function",
    [lambda x: itertools.repeat(x * 2), lambda x: itertools.cycle([x * 2]), defines_a_class_around_a_later_variable],
)
def test_what_outlives_the_call_gives_real_arrays(function):
    result = next(jit(function)(X))
    assert type(result) is np.ndarray
    assert_same(result, X * 2)


def test_a_recursion_through_a_built_in_goes_as_deep_as_in_python():
    def depth(n):
        return sum(depth(n - 1) for _ in [0]) + 1 if n else 0

    assert_same(jit(lambda x: x * depth(200))(X), X * 200)


def test_a_deque_must_not_change_while_it_is_iterated():
    @jit
    def grow(queue):
        for item in queue:
            queue.append(item)

    with pytest.raises(RuntimeError, match="deque mutated during iteration"):
        grow(collections.deque([1]))
