"""A call follows the attributes and items that its function reads. The plain function gives the expected value."""

import argparse
import array
import collections
import dataclasses
import functools
import operator
import sys
import types

import numpy as np
import pandas as pd
import pytest

from exprc import jit, nn
from tests.helpers import call_at, python_runs

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def follows(function, *changes, arguments=(), level="replay"):
    jitted, before = jit(function), None
    for change in (lambda: None, *changes):
        change()
        expected = function(X, *arguments)
        assert before is None or not np.allclose(expected, before)
        for actual in (jitted(X, *arguments), call_at(level, jitted, X, *arguments)):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
        before = expected


def setter(owner, name, value):
    return functools.partial(setattr, owner, name, value)


class Ridge:
    strength = 0.5

    def __init__(self):
        self.w, self.bias, self.epoch, self.history = np.float32([1, 2, 3]), 0.25, 0, []

    @property
    def penalty(self):
        return self.strength * (self.w**2).sum()

    def predict(self, x):
        return x @ self.w + self.bias

    def __call__(self, x):
        return self.predict(x) + self.penalty

    def next_epoch(self):
        self.epoch += 1
        self.history.append(self.epoch)
        self.w *= 2


@pytest.mark.parametrize("form", ["method", "object", "closure", "partial", "argument"])
def test_a_model_is_read_as_it_is_now(form, monkeypatch):
    model = Ridge()
    function = {
        "method": model.__call__,
        "object": model,
        "closure": lambda x: model(x),
        "partial": functools.partial(Ridge.__call__, model),
        "argument": lambda x, given: given(x),
    }[form]
    follows(
        function,
        setter(model, "w", np.float32([3, 1, -2])),
        setter(model, "bias", 7.0),
        model.next_epoch,
        lambda: monkeypatch.setattr(Ridge, "strength", 2.0),
        setter(model, "strength", 3.0),
        arguments=(model,) * (form == "argument"),
    )


def test_what_the_function_ignores_or_reads_directly_costs_no_trace():
    model = Ridge()
    predict = jit(model.predict)
    with python_runs() as runs:
        for _ in range(3):
            model.next_epoch()
            for x in (X, X[:2]):
                np.testing.assert_allclose(predict(x), x @ model.w + model.bias, rtol=1e-5)
    assert len(runs) == 2


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class WithStaticMethod:
    scale = 1.0

    @staticmethod
    def get():
        return WithStaticMethod.scale


@pytest.mark.parametrize("holder", [Slotted(), types.SimpleNamespace(scale=1.0), types.ModuleType("mine"), lambda: 0])
def test_every_kind_of_object(holder):
    holder.scale = 1.0
    follows(lambda x: x * holder.scale, setter(holder, "scale", 2.0), setter(holder, "scale", np.float32([1, 2, 3])))
    follows(lambda x: x * sum(getattr(holder, name) for name in ("scale",)), setter(holder, "scale", 5))


def test_a_class_behind_a_static_method(monkeypatch):
    follows(lambda x: x * WithStaticMethod.get(), lambda: monkeypatch.setattr(WithStaticMethod, "scale", 2.0))


@pytest.mark.parametrize(
    "kind", [dict, collections.OrderedDict, collections.UserDict, lambda **x: collections.ChainMap(x)]
)
def test_items_of_a_dict(kind):
    terms = kind(a=1.0, b=np.float32([1, 2, 3]))
    follows(
        lambda x: sum(x * np.exp(term) for term in terms.values()),
        lambda: terms.update(a=2.0),
        lambda: terms["b"].fill(0.5),
        lambda: terms.update(c=0.5),
        lambda: terms.pop("a"),
        level="rerun" if isinstance(terms, collections.ChainMap) else "replay",
    )


@pytest.mark.parametrize("kind", [list, collections.deque, collections.UserList])
def test_layers_in_a_list(kind):
    layers = kind([(Ridge(), np.tanh)])
    follows(
        lambda x: sum(activation(layer(x) / 20) for layer, activation in layers),
        lambda: layers.append((Ridge(), np.sin)),
        lambda: layers[0][0].next_epoch(),
        lambda: layers.__setitem__(0, (layers[0][0], np.cos)),
        level="rerun" if kind is collections.UserList else "replay",
    )


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
@pytest.mark.parametrize(
    ("view_of", "total", "replayed"),
    [
        (types.MappingProxyType, lambda view: sum(view.values()), None),
        (operator.methodcaller("values"), sum, collections.UserDict),
        (operator.methodcaller("items"), lambda view: sum(value for _, value in view), collections.UserDict),
    ],
)
def test_a_dict_behind_a_view(kind, view_of, total, replayed):
    terms = kind(a=1.0)
    view = view_of(terms)
    changes = lambda: terms.update(a=2.0), lambda: terms.update(b=1.0)
    follows(lambda x: x * total(view), *changes, level="replay" if kind is replayed else "rerun")


def test_a_bound_get():
    get = (terms := {"a": 1.0}).get
    follows(lambda x: x * (get("a") + get("b", 0)), lambda: terms.update(a=2.0), lambda: terms.update(b=1.0))


def test_a_bound_get_that_catches_a_key_error_reruns_while_the_key_is_missing():
    get = types.MethodType(collections.abc.Mapping.get, terms := collections.UserDict(a=1.0))
    jitted = jit(lambda x: x * (get("a") + get("b", 0)))
    for level, change in (("rerun", {}), ("rerun", {"a": 2.0}), ("replay", {"b": 1.0})):
        terms.update(change)
        for actual in (jitted(X), call_at(level, jitted, X)):
            np.testing.assert_allclose(actual, X * sum(terms.values()))


@pytest.mark.parametrize("buffer", [array.array("d", [1]), bytearray([1]), memoryview(bytearray([1]))])
def test_a_buffer(buffer):
    follows(lambda x: x * buffer[0], functools.partial(operator.setitem, buffer, 0, 4), level="rerun")


def test_an_object_in_a_frozen_set():
    models = frozenset([model := Ridge()])
    follows(lambda x: sum(each(x) for each in models), setter(model, "bias", 7.0))


class Bare:
    pass


@pytest.mark.parametrize("kind", [Bare, types.SimpleNamespace, argparse.Namespace])
@pytest.mark.parametrize(
    ("level", "total"),
    [
        ("replay", lambda holder: sum(vars(holder).values())),
        ("replay", lambda holder: sum(holder.__dict__.values())),
        ("replay", lambda holder: sum(getattr(holder, f"w{i}", 0.0) for i in range(3))),
        ("rerun", lambda held: sum(operator.attrgetter(f"w{i}")(held) for i in range(3) if hasattr(held, f"w{i}"))),
    ],
)
def test_attributes_that_the_code_does_not_name(kind, level, total):
    holder = kind()
    holder.w0 = 1.0
    changes = setter(holder, "w0", 2.0), setter(holder, "w1", 3.0), functools.partial(delattr, holder, "w0")
    follows(lambda x: x * total(holder), *changes, level=level)


def test_the_fields_of_a_dataclass():
    holder = Slotted()
    level = "rerun" if sys.version_info < (3, 12) else "replay"  # before that, `astuple` passed a float to `deepcopy`
    follows(lambda x: x * sum(dataclasses.astuple(holder)), setter(holder, "scale", 2.0), level=level)
    holder.scale = np.float32([1, 2, 3])
    follows(lambda x: x * np.exp(holder.scale), lambda: holder.scale.fill(0.5))


def test_switches_and_callbacks():
    options = types.SimpleNamespace(mode="sum", keep=True, after=np.exp)
    follows(
        lambda x: options.after(getattr(x, options.mode)(1) * (1 if options.keep else 0.5)),
        setter(options, "mode", "max"),
        setter(options, "keep", False),
        setter(options, "after", lambda x: x + 1),
    )


def test_a_table_in_an_attribute():
    holder = types.SimpleNamespace(table=pd.DataFrame({"gain": [1.0, 2.0, 3.0]}))
    follows(
        lambda x: x * holder.table["gain"].to_numpy(),
        lambda: holder.table.__setitem__("gain", [4.0, 5.0, 6.0]),
        level="rerun",
    )


def test_a_layer_inside_one_of_ours(engine):
    class Scale(nn.Module):
        factor = 2.0

        def forward(self, x):
            return x * self.factor

    model = nn.Sequential(nn.ReLU(), scale := Scale())
    run = jit(model, engine=engine)
    for scale.factor in (2.0, 3.0):
        np.testing.assert_allclose(run(X), np.maximum(X, 0) * scale.factor)


def test_a_python_number_from_an_array_that_is_also_read_directly():
    model = Ridge()
    follows(lambda x: x @ model.w + float(model.w.max()), model.next_epoch, level="rerun")
