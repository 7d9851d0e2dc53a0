import numpy as np
import pytest

import exprc
from exprc import dsl, nn
from tests.nn.pretrained.checkpoints import gelu, gelu_tanh


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run(engine, layer, x):
    return np.asarray(dsl.compute(engine, layer(dsl.leaf(x))))


def wide(parameter):
    return np.asarray(parameter.data, np.float64)


def assert_close(got, expected):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("leading", [(), (3,), (3, 5)])
def test_linear_follows_its_formula(engine, leading):
    layer, x = nn.Linear(33, 7, engine=engine), normal(*leading, 33)
    assert_close(run(engine, layer, x), x @ wide(layer.weight).T + wide(layer.bias))


@pytest.mark.parametrize(("shape", "axes"), [(33, -1), ((5, 33), (-2, -1))])
def test_layer_norm_follows_its_formula(engine, shape, axes):
    layer, x = nn.LayerNorm(shape, eps=np.float64(0.1), engine=engine), normal(3, 5, 33)
    weight = normal(*layer.weight.shape)
    layer.load_state_dict({"weight": weight, "bias": -weight})
    y = x.astype(np.float64)
    expected = (y - y.mean(axes, keepdims=True)) / np.sqrt(y.var(axes, keepdims=True) + 0.1) * weight - weight
    assert_close(run(engine, layer, x), expected)


@pytest.mark.parametrize(("approximate", "formula"), [("none", gelu), ("tanh", gelu_tanh)])
def test_gelu_follows_its_formula(engine, approximate, formula):
    x = np.linspace(-14, 21, 71, dtype=np.float32)
    assert_close(run(engine, nn.GELU(approximate), x), formula(x.astype(np.float64)))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_embedding_picks_rows(engine, dtype):
    layer, ids = nn.Embedding(300, 5, engine=engine), np.array([[0, 255], [7, 7]], dtype)
    assert_close(run(engine, layer, ids), wide(layer.weight)[ids])


@pytest.mark.parametrize("bad", [-1, 9])
def test_embedding_refuses_an_id_outside_its_table(engine, bad):
    with pytest.raises(exprc.BoundsError):
        run(engine, nn.Embedding(9, 5, engine=engine), np.array([0, bad]))


def test_samples_in_a_batch_are_independent(engine):
    model = nn.Sequential(
        nn.Embedding(9, 33, engine=engine), nn.LayerNorm(33, engine=engine), nn.Linear(33, 4, engine=engine), nn.GELU()
    )
    ids = np.arange(9).reshape(3, 3)
    assert_close(run(engine, model, ids), np.concatenate([run(engine, model, sample[None]) for sample in ids]))


def test_fusion_crosses_layers(engine):
    model = nn.Sequential(nn.Linear(64, 64, engine=engine), nn.GELU("tanh"))
    assert len(dsl.explain(engine, model(normal(32, 64))).kernels) == 1


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.int64, np.float64])
def test_layers_do_not_promote_to_float64(engine, dtype):
    for layer in (nn.Linear(4, 2, engine=engine), nn.LayerNorm(4, engine=engine)):
        assert layer(np.ones((3, 4), dtype)).dtype == np.float32
    assert nn.GELU()(np.ones(3, dtype)).dtype == (np.float64 if dtype is np.float64 else np.float32)


def test_parameters_start_as_in_pytorch(engine):
    first, second = nn.Linear(100, 200, engine=engine), nn.Linear(100, 200, engine=engine)
    assert first.weight.shape == (200, 100)
    assert 0.099 < np.abs(wide(first.weight)).max() <= 0.1001
    assert 0.09 < np.abs(wide(first.bias)).max() <= 0.1001
    assert not np.array_equal(wide(first.weight), wide(second.weight))
    assert wide(nn.Embedding(100, 200, engine=engine).weight).std() == pytest.approx(1, abs=0.05)
    norm = nn.LayerNorm(2, engine=engine)
    assert (wide(norm.weight).tolist(), wide(norm.bias).tolist()) == ([1, 1], [0, 0])


def test_optional_parameters_can_be_left_out(engine):
    assert list(nn.Linear(2, 2, bias=False, engine=engine).state_dict()) == ["weight"]
    assert list(nn.LayerNorm(2, bias=False, engine=engine).state_dict()) == ["weight"]
    assert not nn.LayerNorm(2, elementwise_affine=False, engine=engine).state_dict()


@pytest.mark.parametrize(
    ("mistake", "code"),
    [
        (lambda: nn.Linear(4, 2)(normal(3, 5)), "shape-conflict"),
        (lambda: nn.LayerNorm(4)(normal(3, 1)), "shape-conflict"),
        (lambda: nn.Embedding(4, 2)(normal(3)), "bad-ids"),
        (lambda: nn.Linear(-1, 2), "bad-size"),
        (lambda: nn.Linear(2, 2, dtype=np.int32), "unsupported-dtype"),
        (lambda: nn.Linear(2, 2, engine="cpu"), "not-an-engine"),
        (lambda: nn.GELU("fast"), "bad-approximation"),
        (lambda: nn.Sequential(nn.GELU), "not-a-layer"),
    ],
)
def test_mistakes_get_a_coded_error(mistake, code):
    with pytest.raises(exprc.ExprcError) as caught:
        mistake()
    assert caught.value.code == code


def test_the_largest_unsigned_id_does_not_count_from_the_end():
    with pytest.raises(exprc.BoundsError):
        exprc.jit(nn.Embedding(4, 2))(np.array([2**64 - 1], np.uint64))
