"""`EXPRC_DEBUG=passes` prints the IR after each pass, and changes no result."""

import re

import numpy as np
import pytest

import exprc
from exprc import dsl
from tests.helpers import assert_close

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)


def attention(x):
    weights = np.exp((scores := x @ x.T) - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ x


def shifted_in_place(x):
    x[1:] = x[:-1]
    return x


@pytest.fixture
def printing_engine(monkeypatch):
    monkeypatch.setenv("EXPRC_DEBUG", "passes")
    return exprc.CpuEngine()


def passes_that_changed_the_ir(capsys):
    return re.findall(r"^\[passes\] after (\w+):$", capsys.readouterr().err, re.MULTILINE)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (attention, "recognise_attention"),
        (lambda x: x.argmax(1), "expand_arg_reductions"),
        (lambda x: np.exp(x) + np.exp(x), "simplify"),
        (shifted_in_place, "remove_hazards"),
    ],
)
def test_a_pass_that_changes_the_ir_is_followed_by_it(printing_engine, capsys, function, name):
    assert_close(exprc.jit(function, engine=printing_engine, fullgraph=True)(X.copy()), function(X.copy()))
    assert name in passes_that_changed_the_ir(capsys)


def test_a_backward_pass_is_printed(printing_engine, capsys):
    gradient = exprc.jit(exprc.grad(lambda x: np.sin(x).sum()), engine=printing_engine, fullgraph=True)
    assert_close(gradient(X), np.cos(X))
    assert "differentiate" in passes_that_changed_the_ir(capsys)


def test_the_open_axes_of_layer_code_are_printed(printing_engine, capsys):
    result = dsl.compute(printing_engine, dsl.leaf(printing_engine.from_matrix(X)) + dsl.row())
    assert_close(result, X + np.arange(8)[:, None])
    printed = capsys.readouterr().err
    assert "?" in printed.partition("after lower_grid_views")[0]
    assert "?" not in printed.partition("after lower_grid_views")[2]


def test_results_that_are_kept_apart_have_a_reason(printing_engine, capsys):
    x = dsl.leaf(X)
    dsl.compute(printing_engine, (x.sum(0), x.sum(1)))
    assert "is not part of group 2, because it reduces over other axes" in capsys.readouterr().err
