"""LSTM and GRU with PyTorch's weights: outputs, last states and every gradient. `make test-torch` runs these."""

import numpy as np
import pytest

import exprc
from exprc import nn
from tests.helpers import assert_close, floats

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    ("name", "sizes", "options", "shape"),
    [
        ("LSTM", (8, 40), {}, (7, 3, 8)),
        ("LSTM", (5, 6, 2), {"bidirectional": True, "proj_size": 4, "batch_first": True}, (3, 4, 5)),
        ("LSTM", (5, 6), {"bias": False}, (4, 5)),
        ("GRU", (33, 64), {}, (9, 8, 33)),
        ("GRU", (5, 6, 2), {"bidirectional": True, "batch_first": True, "bias": False}, (3, 4, 5)),
        ("GRU", (5, 6, 2), {"dropout": 1.0}, (1, 5)),
    ],
)
def test_recurrent_layers(engine, name, sizes, options, shape):
    import torch

    torch.manual_seed(0)
    theirs, ours = getattr(torch.nn, name)(*sizes, **options), getattr(nn, name)(*sizes, **options, engine=engine)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: tensor.numpy() for key, tensor in theirs.state_dict().items()})

    def results(layer, x, *start):
        output, state = layer(x, (start if name == "LSTM" else start[0]) if start else None)
        return [output, *(state if name == "LSTM" else [state])]

    def loss(layer, inputs, convert=np.asarray):
        found = results(layer, *inputs)
        return sum((each * convert(weight)).sum() for each, weight in zip(found, weights, strict=True)), found

    weights = [floats(*each.shape, seed=n) for n, each in enumerate(results(theirs, torch.zeros(shape)))]
    inputs = [floats(*each, seed=5 + n) for n, each in enumerate([shape, *(x.shape for x in weights[1:])])]
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    total, expected = loss(theirs, tensors, torch.tensor)
    total.backward()
    (by_name, by_input), found = exprc.jit(exprc.grad(loss, (0, 1), has_aux=True), engine=engine)(ours, inputs)
    for actual, tensor in zip(found, expected, strict=True):
        assert_close(actual, tensor.detach().numpy())
    for actual, tensor in zip((*by_name.values(), *by_input), (*theirs.parameters(), *tensors), strict=True):
        assert_close(actual, tensor.grad.numpy(), 1e-4)
