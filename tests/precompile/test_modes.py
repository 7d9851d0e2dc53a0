"""An anchor's layers are scanned in training and in eval mode."""

import sys
import textwrap

import numpy as np
import pytest

import exprc
from exprc import dsl, nn
from exprc.nn.parameter import without_initialisation
from exprc.precompile.modes import models_within_reach
from tests.helpers import assert_close, floats, value
from tests.precompile.registry_folders import launches_of, scanned, scanned_once, write_source

LAYERS = """
    SPEC = exprc.Spec(8)

    class Moody(nn.Module):
        def forward(self, x):
            return dsl.sqrt(x) if self.training else abs(x)

    class Outer(nn.Module):
        def __init__(self):
            self.parts = [Moody()]

        def forward(self, x):
            return self.parts[0](x)
"""
ANCHORS = {
    "class": "exprc.anchor(SPEC)(Outer)",
    "instance in eval mode": "exprc.anchor(SPEC)(Outer().eval())",
    "method": "exprc.anchor(SPEC)(Outer.forward)",
    "bound method": "exprc.anchor(SPEC)(Outer().forward)",
    "argument": "exprc.anchor([Outer()], SPEC)(lambda models, x: models[0](x))",
    "global": "model = Outer(); helper = lambda x: model(x); exprc.anchor(SPEC)(exprc.jit(lambda x: helper(x)))",
    "closure": "exprc.anchor(SPEC)((lambda model: lambda x: model(x))(Outer()))",
    "module attribute": "me = __import__(__name__); me.a = Outer(); exprc.anchor(SPEC)(lambda x: me.a(x))",
    "own namespace": "a, names = Outer(), globals(); exprc.anchor(SPEC)(lambda x: names['a'](x))",
    "built at first use": "import functools; get = functools.cache(Outer); exprc.anchor(SPEC)(lambda x: get()(x))",
}


def kernels_found(folder, text):
    """The operations of each kernel, and the module that was scanned."""
    path = write_source(folder, f"{LAYERS}\n    {text}")
    launches = launches_of(path)
    operations = [{step.op for step in launch.kernel.body} & {"sqrt", "absolute"} for launch in launches]
    return {"+".join(sorted(each)) for each in operations if each}, sys.modules[path.stem]


@pytest.mark.parametrize("anchor", ANCHORS)
def test_both_modes_are_scanned(tmp_path, anchor):
    assert kernels_found(tmp_path, ANCHORS[anchor])[0] == {"sqrt", "absolute"}


def test_two_models_are_scanned_in_different_modes_and_keep_their_own(tmp_path):
    text = "a, b = Outer(), Outer().eval(); a.parts[0].eval(); exprc.anchor(SPEC)(lambda x: a(x) + b(-x))"
    kernels, module = kernels_found(tmp_path, text)
    assert kernels == {"sqrt", "absolute", "absolute+sqrt"}
    modes = [layer.training for model in (module.a, module.b) for layer in (model, *model.parts)]
    assert modes == [True, False, False, False]


def test_each_class_of_layer_is_scanned_in_the_opposite_mode_to_the_rest(tmp_path):
    text = (
        "a = Outer(); a.parts.append(type('Other', (Moody,), {})()); "
        "exprc.anchor(SPEC)(lambda x: a(x) + a.parts[1](-x))"
    )
    kernels, module = kernels_found(tmp_path, text)
    assert kernels == {"sqrt", "absolute", "absolute+sqrt"}
    assert all(layer.training for layer in module.a.parts)


def test_a_function_that_has_run_finds_only_the_models_that_it_names(tmp_path):
    text = (
        "import numpy; a, b, spare = Outer(), Outer(), [Outer(), Outer()]; f = exprc.jit(lambda x: a(x) + b(-x)); "
        "f(numpy.ones(8, 'f')); exprc.anchor(SPEC)(f)"
    )
    assert "absolute+sqrt" in kernels_found(tmp_path, text)[0]


@pytest.mark.parametrize(("function", "name"), [(np.random.default_rng, "stray"), (textwrap.dedent, "re")])
def test_the_search_for_models_stops_at_a_library(monkeypatch, function, name):
    """NumPy's function is compiled, and the other is Python that names `re`."""
    mine = nn.GELU()
    monkeypatch.setitem(function.__globals__, name, nn.GELU())
    assert models_within_reach(lambda x: (mine(x), function)) == [mine]


def test_a_mode_that_the_call_does_not_suit_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="is left out in eval mode: ZeroDivisionError"):
        kernels, _ = kernels_found(tmp_path, "a = Outer(); exprc.anchor(SPEC)(lambda x: a(x) * (1 / a.training))")
    assert kernels == {"sqrt"}


@pytest.fixture(scope="module")
def registry_of_a_class(tmp_path_factory):
    return scanned(tmp_path_factory.mktemp("outer"), f"{LAYERS}\n    {ANCHORS['class']}")


def test_strict_mode_works_after_eval(new_process, new_engine, registry_of_a_class):
    names = {"exprc": exprc, "dsl": dsl, "nn": nn}
    exec(textwrap.dedent(LAYERS), names)
    exprc.load_registry(registry_of_a_class)
    model, engine, x = names["Outer"](), new_engine(strict=True), np.float32([1, 4, 9])
    assert_close(value(engine, model(dsl.leaf(x))), [1, 2, 3])
    assert_close(value(engine, model.eval()(dsl.leaf(-x))), [1, 4, 9])


def test_a_frozen_model_is_scanned_in_its_one_mode(tmp_path):
    text = "frozen = nn.freeze(Outer()); exprc.anchor(SPEC)(nn.Sequential(frozen)); exprc.anchor(SPEC)(frozen)"
    assert kernels_found(tmp_path, text)[0] == {"absolute"}


NORMED = "nn.Sequential(nn.Linear(64, 128), nn.BatchNorm(128))"


@pytest.mark.parametrize("anchored", [f"nn.freeze({NORMED})", pytest.param(NORMED, marks=pytest.mark.sweep)])
def test_strict_mode_runs_a_frozen_model(new_process, new_engine, anchored):
    registry = scanned_once(f"exprc.anchor(exprc.Spec((4, 64)))({anchored})")
    new_process()
    exprc.load_registry(registry)
    engine, x = new_engine(strict=True), floats(4, 64)
    with without_initialisation():
        model = nn.Sequential(nn.Linear(64, 128, engine=engine), nn.BatchNorm(128, engine=engine))
    weights = {
        "0.weight": floats(128, 64),
        "0.bias": floats(128),
        "1.weight": floats(128, seed=1),
        "1.bias": floats(128, seed=2),
    }
    for name, array in weights.items():
        engine.write(model.state_dict()[name], array)
    expected = (x @ weights["0.weight"].T + weights["0.bias"]) / np.sqrt(1 + 1e-5) * weights["1.weight"] + weights[
        "1.bias"
    ]
    assert_close(exprc.jit(nn.freeze(model))(x), expected, 1e-4)
