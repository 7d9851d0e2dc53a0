"""What `dsl` offers to layers besides formulas works for a layer that a user writes."""

import numpy as np
import pytest

import exprc
from exprc import dsl, nn
from tests.helpers import refused


def test_the_root_package_and_dsl_share_their_names():
    shared = set(exprc.__all__) & set(dsl.__all__)
    assert shared and all(getattr(exprc, name) is getattr(dsl, name) for name in shared)


def test_untraced_functions_run_as_their_roles_say_in_a_replay():
    events, settings = [], {"gain": 2.0}
    prepare = dsl.untraced("prepares")(lambda: events.append("prepares"))
    follow = dsl.untraced("follows")(lambda: events.append("follows"))
    gain = dsl.untraced("reads")(lambda: settings["gain"])

    @exprc.jit(fullgraph=True)
    def scaled(x):
        follow()
        prepare()
        return x * gain()

    x = np.ones(3, np.float32)
    assert scaled(x)[0] == 2
    assert events[-2:] == ["prepares", "follows"]
    events.clear()
    assert scaled(x)[0] == 2
    assert events == ["follows"]
    settings["gain"] = 3.0
    assert scaled(x)[0] == 3
    with refused(ValueError, "bad-option"):
        dsl.untraced("writes")


@pytest.mark.parametrize(("value", "expected"), [(1.0, 1.0), (np.nan, 0.0)])
def test_a_step_can_take_an_assignment_back(value, expected):
    total = nn.Buffer(np.zeros(2, np.float32))

    @exprc.jit
    @dsl.never_plain
    def step(x):
        def add():
            total[...] = total + x
            return dsl.all_true([dsl.isfinite(x)], dsl.leaf(True))

        is_finite, assigned = dsl.track_assignments(add)
        for buffer, old in assigned:
            buffer[...] = dsl.select(is_finite, buffer, old)

    step(np.full(2, value, np.float32))
    assert np.asarray(total.data).tolist() == [expected] * 2


def test_a_sealed_function_checks_its_arguments_and_reads_elements_but_not_attributes():
    layer = nn.Linear(2, 2, bias=False)
    layer.factor = 2
    run = exprc.jit(dsl.sealed(lambda x: layer(x) * layer.factor))
    run(np.ones(2, np.float32))
    layer.load_state_dict({"weight": np.eye(2, dtype=np.float32)})
    layer.factor = 5
    assert np.asarray(run(np.float32([1, 3]))).tolist() == [2, 6]
    assert np.asarray(run(np.ones((1, 2), np.float32))).tolist() == [[5, 5]]


def test_replaced_data_is_seen_by_a_jitted_function():
    weight = nn.Parameter(np.ones(2, np.float32))
    double = exprc.jit(lambda: weight * 2)
    assert np.asarray(double()).tolist() == [2, 2]
    weight.replace_data(weight.data.engine.from_matrix(np.full(2, 3, np.float32)))
    assert np.asarray(double()).tolist() == [6, 6]
    with refused(TypeError, "not-a-tensor"):
        weight.replace_data(np.ones(2))


def test_subclasses_may_use_everyday_names(tmp_path):
    class Scheduled(nn.SGD):
        def update(self, epoch):
            self.state = {"epoch": epoch}

    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(1, 1, bias=False)
            self.precision_profile, self.held_attributes = "mine", []

    model, x = Layer(), np.ones((1, 1), np.float32)
    before = np.asarray(model.weight.data).copy()
    optimizer = Scheduled(model.parameters(), lr=0.25)
    optimizer.update(3)
    nn.train_step(model, nn.mse_loss, optimizer)(x, 0 * x)
    nn.save(tmp_path / "run.safetensors", model, optimizer)
    np.testing.assert_allclose(np.asarray(model.weight.data), before / 2, rtol=1e-6)
