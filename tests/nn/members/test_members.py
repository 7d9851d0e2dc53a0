"""Wherever a module holds a parameter, it is found or refused."""

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import queue
import types
import weakref
from typing import Any

import numpy as np
import pytest
from safetensors.numpy import load_file

import exprc
from exprc import nn
from exprc.nn.checkpoints import tensor_file
from tests.helpers import assert_close, assert_same, call_at, floats, refused

X, Y = floats(8, 3), floats(8, 3) * 2
GAIN = nn.Parameter([1.0, 2.0, 3.0])
TEACHER = nn.Linear(3, 3)


@dataclasses.dataclass(frozen=True)
class Record:
    item: Any


class Slotted:
    __slots__ = ("empty", "item")

    def __init__(self, item):
        self.item = item


class Labelled(list):
    def __init__(self, item):
        self.item = item


class SlottedModule(nn.Module):
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


def object_array(item):
    array = np.empty((1, 2), object)
    array[0, 1] = item
    return array


def queued(item):
    (waiting := queue.Queue()).put(item)
    return waiting


def on_a_buffer(item):
    (buffer := nn.Buffer(0)).item = item
    return buffer


def in_a_method(layer, decorate=lambda method: method, base=nn.Module):
    class Residual(base):
        @decorate
        def forward(self, x):
            return x + layer(x)

    return Residual()


def in_a_default(layer):
    class Residual(nn.Module):
        def forward(self, x, inner=layer):
            return x + inner(x)

    return Residual()


def decorated(method):
    return lambda *args: method(*args)


def chained(item):
    return functools.reduce(lambda inner, _: Record(inner), range(2000), item)


class Net(nn.Module):
    def __init__(self, held=None, engine=None):
        self.held = held
        self.first = nn.Linear(3, 3, engine=engine)

    def forward(self, x):
        return self.first(x)


NAMED = {
    "dataclass": (Record, "item"),
    "slots": (Slotted, "item"),
    "slots of a module": (SlottedModule, "item"),
    "namespace": (lambda x: types.SimpleNamespace(item=x), "item"),
    "namedtuple": (collections.namedtuple("Pair", "item"), "0"),
    "deque": (lambda x: collections.deque([1, x]), "1"),
    "mapping": (lambda x: collections.UserDict(item=x), "data.item"),
    "mapping proxy": (lambda x: types.MappingProxyType({"item": x}), "item"),
    "attribute of a list": (Labelled, "item"),
    "attribute of a buffer": (on_a_buffer, "item"),
    "object array": (object_array, "1"),
    "queue": (queued, "queue.0"),
    "partial": (functools.partial, "func"),
    "keyword of a partial": (lambda x: functools.partial(print, end=x), "keywords.end"),
    "bound method": (lambda x: x.forward, "__self__"),
    "jitted": (exprc.jit, "__wrapped__"),
    "nested": (lambda x: [{"key": Record(Net(Record([x])))}], "0.key.item.held.item.0"),
    "after plain data": (lambda x: Record([[("a", 1)], {"b": [[[[[x]]]]]}]), "item.1.b.0.0.0.0.0"),
    "deep": (chained, ".".join(["item"] * 2000)),
    "key with an address": (lambda x: {object(): x}, "0"),
}

UNNAMED = {
    "set": (lambda x: {x}, "<in a set>"),
    "frozenset": (lambda x: Record(frozenset([x])), "item.<in a frozenset>"),
    "key": (lambda x: {x: 1}, "<a key>"),
    "key in an object": (lambda x: Record({x: 1}), "item.<a key>"),
    "closure": (lambda layer: nn.Sequential(lambda x: x + layer(x)), "0.<the variable layer>"),
    "default": (lambda layer: lambda x, layer=layer: layer(x), "<a default>"),
    "global": (lambda layer: eval("lambda x: layer(x)", {"layer": layer}), "<the global layer>"),
    "class attribute": (lambda x: type("Shared", (nn.Module,), {"item": x})(), "__class__.item"),
    "class attribute of an object": (lambda x: type("Shared", (), {"item": x})(), "__class__.item"),
    "closure of a method": (in_a_method, "__class__.forward.<the variable layer>"),
    "of a decorated method": (lambda x: in_a_method(x, decorated), "__class__.forward.<the variable layer>"),
    "of a jitted method": (lambda x: in_a_method(x, exprc.jit), "__class__.forward.<the variable layer>"),
    "of a property": (lambda x: in_a_method(x, property), "__class__.forward.<the variable layer>"),
    "of an object's method": (lambda x: in_a_method(x, base=object), "__class__.forward.<the variable layer>"),
    "default of a method": (in_a_default, "__class__.forward.<a default>"),
    "iterator": (itertools.repeat, "<in a repeat>"),
}


@pytest.mark.parametrize(("hold", "way"), NAMED.values(), ids=NAMED)
def test_a_layer_behind_attributes_keys_and_indices_is_found(tmp_path, hold, way):
    layer, other = nn.Linear(3, 3), nn.Linear(3, 3)
    model = Net(hold(layer))
    assert {id(layer.weight), id(layer.bias)} <= {*map(id, model.parameters())}
    assert model.state_dict()[f"held.{way}.weight"] is layer.weight.data
    nn.save(tmp_path / "run", model)
    nn.load(tmp_path / "run", Net(hold(other)))
    assert_same(other.weight.data, layer.weight.data)
    model.eval().set_precision(nn.PrecisionProfile.float16())
    assert not layer.training and layer.weight.dtype == np.float16


@pytest.mark.parametrize(("hold", "way"), UNNAMED.values(), ids=UNNAMED)
def test_a_layer_without_a_lasting_name_is_refused_until_it_has_one(tmp_path, hold, way):
    model = Net(hold(layer := nn.Linear(3, 3)))
    for use in (
        model.parameters,
        model.state_dict,
        model.eval,
        lambda: nn.save(tmp_path / "run", model),
        lambda: exprc.grad(lambda model: model(X).sum())(model),
    ):
        with refused(exprc.ExprcError, "hidden-parameter", f"Net.held.{way}.weight .* attribute"):
            use()
    model.layer = layer
    assert list(model.state_dict()) == ["first.weight", "first.bias", "layer.weight", "layer.bias"]


def test_a_parameter_in_an_object_is_trained_by_replays(engine):
    class Scaled(nn.Module):
        def __init__(self):
            self.parts = Record(nn.Parameter([1.0, 2.0, 3.0], engine=engine))

        def forward(self, x):
            return x * self.parts.item

    model, gain = Scaled(), np.array([1, 2, 3], np.float32)
    step = nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), 0.1))
    step(X, Y)
    call_at("replay", step, X, Y)
    for _ in range(2):
        gain = gain - 0.1 * (2 * (X * gain - Y) * X).sum(0) / Y.size
    assert_close(model.parts.item.data, gain)


def test_a_gradient_follows_a_parameter_that_is_replaced_inside_an_object():
    model = Net(types.SimpleNamespace(gain=nn.Parameter([1.0, 2.0])))
    gradient = exprc.grad(lambda model: (model.held.gain**2).sum())
    gradient(model)
    assert np.asarray(call_at("replay", gradient, model)["held.gain"]).tolist() == [2, 4]
    model.held.gain, model.held.more = nn.Parameter([3.0, 4.0]), nn.Parameter([1.0])
    found = gradient(model)
    assert np.asarray(found["held.gain"]).tolist() == [6, 8] and np.asarray(found["held.more"]).tolist() == [0]


def test_a_parameter_that_only_a_method_or_a_formula_knows_is_refused():
    class Scaled(Net):
        def forward(self, x):
            return self.first(x) * GAIN

    with refused(exprc.ExprcError, "hidden-parameter", "forward.<the global GAIN>"):
        Scaled().parameters()
    assert next(Scaled(GAIN).parameters()) is GAIN
    with refused(exprc.ExprcError, "hidden-parameter", "Net.held is a formula"):
        Net(nn.Parameter([1.0]) * 0.02).parameters()


def test_other_references_to_a_models_own_members_change_nothing(tmp_path):
    model = Net()
    model.index, model.ranks, model.tied = {model.first}, {model.first: 0}, Record(model.first.weight)
    model.first.context, model.first.call = Record(model), model.forward
    model.transposed, model.log = model.first.weight.T, logging.getLogger()
    model.optimizer = nn.Adam(model.parameters())
    model.step = nn.train_step(model, nn.mse_loss, model.optimizer)
    model.trainer = types.SimpleNamespace(model=model, optimizer=model.optimizer)
    model.step(X, Y)
    nn.save(tmp_path / "run", model)
    assert list(model.state_dict()) == ["first.weight", "first.bias"]
    assert load_file(tmp_path / "run").keys() == {"first.weight", "first.bias"}


def test_a_part_may_refer_to_the_rest_of_its_model(tmp_path):
    model = Net()
    first = model.first
    model.sibling = nn.Sequential(nn.LayerNorm(3), lambda x: x @ first.weight)
    model.child = nn.Sequential(nn.LayerNorm(3), lambda x: model.first(x))
    model.held = Net(Record(model))
    for part in (model.sibling, model.child, model.held):
        assert len([*part.parameters()]) == 2 and not part.eval().training
    assert model.training and first.training
    nn.save(tmp_path / "run", model.sibling)
    assert load_file(tmp_path / "run").keys() == {"0.weight", "0.bias"}


def test_a_hidden_layer_cannot_vouch_for_itself(tmp_path):
    model = Net({layer := nn.Linear(3, 3)})
    layer.owner = model
    with refused(exprc.ExprcError, "hidden-parameter"):
        nn.save(tmp_path / "run", model)


def test_a_trainers_other_models_are_not_taken_for_the_models_own():
    model, teacher = Net(), Net()
    trainer = Record([model])
    for held in (types.SimpleNamespace(state=trainer, teacher=teacher), Record([model, teacher])):
        model.held = held
        with refused(exprc.ExprcError, "hidden-parameter", "weakref"):
            model.parameters()
    model.held = trainer, weakref.ref(teacher)
    assert len([*model.parameters()]) == 2


def test_a_method_may_call_another_model_by_a_global_name():
    class Student(Net):
        @decorated
        def forward(self, x):
            return self.first(x) - TEACHER(x)

    assert list(Student().eval().state_dict()) == ["first.weight", "first.bias"] and TEACHER.training


def test_a_parts_method_may_capture_a_layer_of_its_model(tmp_path):
    model = Net()
    model.held = Net(in_a_method(model.first))
    nn.save(tmp_path / "run", model.held)
    assert load_file(tmp_path / "run").keys() == {"first.weight", "first.bias"}


def test_a_kept_output_outlives_the_layer_that_made_it():
    class Keeping(Net):
        def forward(self, x):
            self.last = self.held[0](self.first(x))
            return self.last

    model = Keeping([nn.Linear(3, 3)])
    for _ in range(2):
        model(X)
        model.first, model.held[0] = nn.Linear(3, 3), nn.Linear(3, 3)
    assert list(model.state_dict()) == ["held.0.weight", "held.0.bias", "first.weight", "first.bias"]
    with refused(exprc.ExprcError, "hidden-parameter", "Net.held is a formula"):
        Net(nn.Linear(3, 3)(X)).parameters()


def test_the_advice_for_a_trainers_callback_works():
    class Trainer:
        def log(self):
            return "logged"

    trainer = Trainer()
    trainer.model, trainer.critic = Net(trainer.log), Net()
    with refused(exprc.ExprcError, "hidden-parameter", "weakref.WeakMethod"):
        trainer.model.parameters()
    trainer.model.held = weakref.WeakMethod(trainer.log)
    assert len([*trainer.model.parameters()]) == 2 and trainer.model.held()() == "logged"


def test_a_part_is_saved_alone_though_a_shared_context_refers_to_its_model(tmp_path):
    context = types.SimpleNamespace()
    context.model = nn.Sequential(part := Net(context), Net(context))
    nn.save(tmp_path / "run", part)
    assert load_file(tmp_path / "run").keys() == {"first.weight", "first.bias"}
    assert list(exprc.grad(lambda part: part(X).sum())(part)) == ["first.weight", "first.bias"]


def test_a_layer_that_refers_to_its_owner_is_not_taken_for_a_parent(tmp_path):
    model = Net(Record(layer := nn.Linear(3, 3)))
    layer.owner = model
    with refused(exprc.ExprcError, "hidden-parameter"):
        nn.save(tmp_path / "run", model)


def test_a_parent_is_owned_unless_it_is_behind_a_weak_proxy():
    model = Net(child := Net())
    child.held = weakref.proxy(model)
    assert list(child.eval().state_dict()) == ["first.weight", "first.bias"] and model.first.training
    child.held = model
    assert "held.first.weight" in child.eval().state_dict() and not model.first.training


def test_format_1_keeps_its_names_through_proxies_and_sets(tmp_path):
    key = frozenset({2, 10})
    model = Net({"child": (child := Net()), key: nn.Parameter([0.0])})
    child.held = weakref.proxy(model)
    shapes = {"weight": (3, 3), "bias": (3,)}
    stored = {f"held.child.{way}.{x}": floats(*shapes[x]) for way in ("held.first", "first") for x in shapes}
    stored[f"held.{key}"] = np.float32([7])
    tensor_file.write(tmp_path / "run", {name: nn.Buffer(x).data for name, x in stored.items()}, {"format": 1})
    nn.load(tmp_path / "run", model)
    assert_same(model.first.weight.data, stored["held.child.held.first.weight"])
    assert float(model.held[key].data) == 7


def test_a_frozen_dataclass_follows_the_mode_and_the_precision():
    @dataclasses.dataclass(frozen=True)
    class Frozen(nn.Module):
        layer: nn.Module

    model = Frozen(nn.Linear(3, 3)).eval().set_precision(nn.PrecisionProfile.float16())
    assert not model.training and not model.layer.training and model.layer.weight.dtype == np.float16


def test_a_set_in_a_key_is_named_in_sorted_order():
    letters, shown = frozenset("abcdefgh"), "frozenset({'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h'})"
    keys = {letters: shown, (1, letters): f"(1, {shown})", Record(letters): f"Record(item={shown})"}
    keys[frozenset([letters, "z"])] = f"frozenset({{'z', {shown}}})"
    model = Net({key: nn.Buffer(0) for key in keys})
    assert list(model.state_dict())[:4] == [f"held.{text}" for text in keys.values()]


def test_a_layer_without_tensors_needs_no_name_and_follows_the_mode():
    activation = nn.GELU()
    assert not [*nn.Sequential(lambda x: activation(x)).eval().parameters()] and not activation.training


def test_names_that_collide_lose_no_tensor(tmp_path):
    def build(*values):
        a, b, c, d = (nn.Parameter([value]) for value in values)
        return Net({1: a, "1": b, "a.b": c, "a": {"b": d}})

    model, other = build(1.0, 2.0, 3.0, 4.0), build(0.0, 0.0, 0.0, 0.0)
    nn.save(tmp_path / "run", model, nn.Adam(model.parameters()))
    nn.load(tmp_path / "run", other, nn.Adam(other.parameters()))
    found = {name: float(x) for name, x in other.state_dict().items() if name.startswith("held")}
    assert found == {"held.1#1": 1, "held.1": 2, "held.a.b#1": 3, "held.a.b": 4}
    assert len(exprc.grad(lambda model: model.held[1].sum())(model)) == 6


def test_a_copy_has_its_own_members_wherever_they_are():
    model = Net(on_a_buffer(Record(nn.Parameter([1.0]))))
    twin = copy.deepcopy(model)
    assert {*map(id, twin.parameters())}.isdisjoint(map(id, model.parameters())) and len([*twin.parameters()]) == 3
