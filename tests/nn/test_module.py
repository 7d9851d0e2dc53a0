import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import exprc
from exprc import dsl, nn
from tests.helpers import refused, run_python


class Affine(nn.Module):
    def __init__(self, engine):
        self.scale = nn.Parameter([1.0, 2.0], engine=engine)
        self.shift = nn.Parameter(dsl.zeros(2, np.float32), engine=engine)

    def forward(self, x):
        return x * self.scale + self.shift


def values(module):
    return {name: np.asarray(tensor).tolist() for name, tensor in module.state_dict().items()}


def test_state_dict_names_nested_parameters_and_parameters_skips_repeats(engine):
    model, shared = nn.Module(), Affine(engine)
    model.body = nn.Sequential(nn.GELU(), shared)
    model.heads = {"extra": [shared]}
    shared.owner = model
    assert list(model.state_dict()) == ["body.1.scale", "body.1.shift", "heads.extra.0.scale", "heads.extra.0.shift"]
    assert [id(x) for x in model.parameters()] == [id(shared.scale), id(shared.shift)]


def test_train_and_eval_reach_every_layer(engine):
    model = nn.Sequential(nn.Sequential(Affine(engine)))
    assert model[0][0].training
    assert not model.eval()[0][0].training
    assert model.train()[0][0].training


def test_parameters_stay_live_under_jit(engine):
    model, x = Affine(engine), np.ones(2, np.float32)
    compiled = exprc.jit(model)
    assert compiled(x).tolist() == [1, 2]
    model.load_state_dict({"scale": np.array([3.0, 4.0]), "shift": np.ones(2, np.float16)})
    assert compiled(x).tolist() == [4, 5]
    assert compiled(x).dtype == np.float32


def test_a_jitted_function_can_write_to_a_parameter(engine):
    model = Affine(engine)

    @exprc.jit
    def update(x):
        model.scale -= x
        model.shift[1:] = model.scale[1:]

    for _ in range(2):
        update(np.full(2, 0.25, np.float32))
    assert values(model) == {"scale": [0.5, 1.5], "shift": [0, 1.5]}


def test_a_parameter_is_not_lost_or_left_training_in_silence():
    model = Affine(None)
    with refused(exprc.ExprcError, "not-tracing", "compute_into"):
        model.scale -= 1
    for value in (np.zeros(2), model.scale - 1):
        with refused(exprc.DTypeError, "not-a-parameter", "scale"):
            model.scale = value
    with refused(exprc.ExprcError, "bad-option", "freeze"):
        model.scale.requires_grad = False
    model.shift = None
    assert values(model) == {"scale": [1, 2]}


def test_load_state_dict_reads_everything_before_it_writes(engine):
    model = Affine(engine)
    model.load_state_dict({"scale": model.shift, "shift": model.scale.data})
    assert values(model) == {"scale": [0, 0], "shift": [1, 2]}


def test_load_state_dict_takes_another_engines_tensors(new_engine):
    model, other = nn.Linear(3, 2, engine=new_engine()), nn.Linear(3, 2, engine=new_engine())
    other.load_state_dict({"weight": np.ones((2, 3)), "bias": np.zeros(2)})
    model.load_state_dict(other.state_dict())
    assert values(model) == {"weight": [[1] * 3] * 2, "bias": [0, 0]}


@pytest.mark.parametrize(
    ("rest", "code"),
    [
        ({}, "missing-weight"),
        ({"shift": np.ones(2), "other": np.ones(2)}, "unexpected-weight"),
        ({"shift": np.ones(1)}, "weight-shape"),
        ({"shift": np.ones(2, complex)}, "weight-dtype"),
        ({"shift": None}, "not-an-array"),
    ],
)
def test_a_bad_state_dict_changes_nothing(engine, rest, code):
    model = Affine(engine)
    with pytest.raises(exprc.ExprcError, match=code):
        model.load_state_dict({"scale": np.full(2, 9.0), **rest})
    assert values(model) == {"scale": [1, 2], "shift": [0, 0]}


def test_nn_loads_on_first_use_and_without_the_extras():
    script = (
        "import sys, exprc; assert 'exprc.nn' not in sys.modules; exprc.nn.Linear; "
        "assert not {'safetensors', 'tokenizers', 'huggingface_hub', 'llvmlite'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_copy_of_a_dropout_keeps_its_class_and_draws_for_itself():
    class Named(nn.Dropout):
        name = None

    (layer := Named()).name = "first"
    twin, x = copy.deepcopy(layer), np.ones(64, np.float32)
    assert (type(twin), twin.name) == (Named, "first") and (exprc.jit(twin)(x) != exprc.jit(layer)(x)).any()


def test_making_an_optimizer_reports_memory():
    program = "from exprc import nn; nn.SGD(nn.Linear(2, 2).parameters())"
    assert "[mem] optimizer-created" in run_python(program, NN_MEM_STATS="1").stderr


def test_pickling_a_model_points_to_checkpoints(engine):
    model = nn.Linear(2, 3, engine=engine)
    for value in (model, model.weight, model.weight.data, nn.Adam(model.parameters())):
        with pytest.raises(exprc.DeviceError, match=r"not-picklable.*nn\.save"):
            pickle.dumps(value)
