"""A training step that raises changes nothing, even if Python has needed a value in the middle of it."""

import contextlib
import io
import types

import numpy as np
import pytest

import exprc
from exprc import ExprcError, nn
from exprc.nn.module import named_tensors
from tests.helpers import assert_close, floats, refused
from tests.stacks import slow_on_gpus

X, LABELS = floats(8, 4), np.arange(8) % 3
TABLE = np.arange(3, dtype=np.float32)


def state(model):
    return {name: np.asarray(x.data).tobytes() for name, x in named_tensors(model).items()}


def network(engine=None):
    return nn.Sequential(nn.Linear(4, 3, engine=engine), nn.BatchNorm(3, engine=engine), nn.Dropout(0.3, engine=engine))


def looks_first(logits, labels):
    print(logits, file=io.StringIO())  # which makes the pending assignments
    return nn.cross_entropy(logits, labels)


def looks_last(logits, labels):
    float(exprc.stop_gradient(value := nn.cross_entropy(logits, labels)))
    return value


def asserts(logits, labels):
    assert (labels < 3).all() and np.isfinite(logits).all()
    return logits.sum()


def indexes(logits, labels):
    return logits.sum() * np.take(TABLE, labels).sum()


def looks_and_indexes(logits, labels):
    print(logits, file=io.StringIO())
    return indexes(logits, labels)


def calls_the_host(logits, labels):
    return nn.cross_entropy(logits, labels) * np.linalg.det(exprc.stop_gradient(logits)[:3])


@pytest.mark.parametrize("way", ["train_step", "grad"])
@pytest.mark.parametrize("loss", [looks_first, looks_last, asserts, indexes, looks_and_indexes, calls_the_host])
def test_a_bad_label_changes_no_buffer(loss, way):
    model = network()
    step = nn.train_step(model, loss, nn.SGD(model.parameters(), 0.1))
    gradient = exprc.grad(lambda model, x, labels: loss(model(x), labels))
    call = step if way == "train_step" else lambda x, labels: gradient(model, x, labels)
    for count in (1, 2):
        call(X, LABELS)
        before = state(model)
        with pytest.raises(AssertionError if loss is asserts else IndexError):
            call(X, LABELS + 5)
        assert state(model) == before and int(np.asarray(model[1].num_batches_tracked.data)) == count


@slow_on_gpus
def test_a_batch_of_tensors_changes_no_buffer(engine):
    model = network(engine)
    step, before = nn.train_step(model, looks_first, nn.SGD(model.parameters(), 0.1)), state(model)
    with refused(IndexError, "index-out-of-range"):
        float(step(engine.from_matrix(X), engine.from_matrix(LABELS + 5)))
    assert state(model) == before


def test_a_mistake_in_the_batch_or_the_options_changes_no_buffer():
    model = network()
    step, before = nn.train_step(model, nn.cross_entropy, optimizer := nn.SGD(model.parameters())), state(model)
    with refused(ExprcError, "shape-conflict"):
        step(X, LABELS[:3])
    optimizer.lr = -1
    with refused(ExprcError, "bad-option"):
        step(X, LABELS)
    assert state(model) == before


@pytest.mark.parametrize("catches", [False, True])
@pytest.mark.parametrize("loss", [looks_first, asserts, indexes])
def test_an_earlier_step_in_the_same_call_stays(loss, catches):
    model = network()
    step = nn.train_step(model, loss, nn.SGD(model.parameters(), 0.1))
    mean = (X @ np.asarray(model[0].weight.data).T + np.asarray(model[0].bias.data)).mean(0)

    def twice(x, good, bad):
        step(x, good)
        if not catches:
            return step(x, bad)
        with contextlib.suppress(IndexError, AssertionError):
            return step(x, bad)

    with contextlib.nullcontext() if catches else pytest.raises((IndexError, AssertionError)):
        exprc.jit(twice)(X, LABELS, LABELS + 5)
    assert_close(model[1].running_mean.data, 0.1 * mean)


class Late(nn.Module):
    def __init__(self):
        self.first, self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4)), None

    def forward(self, x):
        hidden = self.first(x)
        if self.head is None:
            self.head = nn.Linear(4, 3)
        return self.head(hidden)


def test_a_layer_that_the_forward_pass_makes_is_refused_until_the_step_is_made_again():
    model = Late()
    optimizer, before = nn.SGD(model.parameters(), 0.1), state(model.first)
    step = nn.train_step(model, nn.cross_entropy, optimizer)
    for _ in range(2):
        with refused(ExprcError, "untrained-parameter", "head.weight"):
            step(X, LABELS)
    assert state(model.first) == before
    step, frozen = nn.train_step(model, nn.cross_entropy, optimizer), state(model.head)
    model.spare = nn.Linear(2, 2)  # which the loss does not use
    step(X, LABELS)
    assert state(model.head) == frozen and state(model.first) != before
    model.head = nn.Linear(4, 5)
    with refused(ExprcError, "untrained-parameter", "head.weight"):
        step(X, LABELS)


def test_a_hidden_layer_that_refers_to_its_model_is_refused():
    model = nn.Linear(4, 3)
    model.held = types.SimpleNamespace(layer=nn.Linear(3, 3))
    model.held.layer.owner = model
    with refused(ExprcError, "hidden-parameter"):
        nn.train_step(model, nn.cross_entropy, nn.SGD([model.weight]))


def test_a_teacher_that_is_not_the_models_may_be_made_later():
    model, teachers = nn.Linear(4, 3), []
    step = nn.train_step(model, lambda y, x: (y + teachers[0](x)).sum(), nn.SGD(model.parameters(), 1))
    teachers.append(nn.Linear(4, 3))
    bias = np.array(model.bias.data)
    step(X, X)
    assert_close(model.bias.data, bias - len(X))
