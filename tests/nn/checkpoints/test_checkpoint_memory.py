"""A checkpoint is written and read one tensor at a time."""

import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

from exprc import CpuEngine, ExprcError, nn
from exprc.nn.checkpoints import saving, tensor_file
from tests.helpers import assert_same, refused
from tests.systems import IS_WINE

MB = 1 << 20


def holding(*tensors):
    model = nn.Module()
    model.held = [nn.Buffer(x) for x in tensors]
    return model


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_saving_and_loading_need_little_more_than_the_largest_tensor(engine, tmp_path):
    arrays = [np.arange(n, n + MB + 3, dtype=np.float32) for n in range(6)]
    model, other = (holding(*(engine.from_matrix(x * factor) for x in arrays)) for factor in (1, 0))
    nn.save(path := tmp_path / "run", holding())
    nn.load(path, holding())  # for the imports
    assert peak_of(lambda: nn.save(path, model)) < 5 * MB
    assert peak_of(lambda: nn.load(path, other)) < 5 * MB
    for number, array in enumerate(arrays):
        assert_same(np.asarray(other.held[number].data), array)


def test_the_safetensors_library_reads_every_type_shape_and_layout(engine, tmp_path):
    kinds = ("bool", "int8", "uint16", "int32", "int64", "float16", "float32")
    arrays = [np.arange(3).astype(kind) for kind in kinds] + [np.zeros((0, 2), np.float32), np.array(1, np.int8)]
    strided = np.arange(24, dtype=np.float32).reshape(4, 6).T[::-2]
    nn.save(tmp_path / "run", holding(*map(engine.from_matrix, arrays), CpuEngine().borrow(strided)))
    stored = load_file(tmp_path / "run")
    for number, array in enumerate([*arrays, strided]):
        assert_same(stored[f"held.{number}"], array)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_an_error_between_two_tensors_leaves_the_old_file_and_no_other(tmp_path, monkeypatch, error):
    def failing(tensor):
        if tensor.shape == (2,):
            raise error
        yield bytes(4)

    (tmp_path / "run").write_bytes(b"old")
    monkeypatch.setattr(tensor_file, "pieces_of", failing)
    with pytest.raises(ExprcError if isinstance(error, OSError) else KeyboardInterrupt):
        nn.save(tmp_path / "run", holding([1.0], [2.0, 3.0]))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(IS_WINE, reason="wine lacks the way in which Windows replaces an open file")
def test_a_save_during_a_load_does_not_mix_two_runs(tmp_path, monkeypatch):
    def fill_and_save(*arguments, fill=saving._fill):
        fill(*arguments)
        nn.save(path, holding([3.0], [4.0]))

    nn.save(path := tmp_path / "run", holding([1.0], [2.0]))
    monkeypatch.setattr(saving, "_fill", fill_and_save)
    nn.load(path, model := holding([0.0], [0.0]))
    assert [float(x.data) for x in model.held] == [1, 2]


def test_a_last_tensor_that_cannot_take_its_values_stops_the_load_before_the_first(tmp_path):
    nn.save(tmp_path / "run", holding([1.0], [300]))
    (frozen := np.zeros(1, np.int64)).setflags(write=False)
    for last, code in ((np.zeros(1, np.int8), "weight-dtype"), (CpuEngine().borrow(frozen), "read-only-output")):
        with refused(ExprcError, code):
            nn.load(tmp_path / "run", model := holding([0.0], last))
        assert float(model.held[0].data) == 0


@pytest.mark.parametrize("name", ["__metadata__", "\ud800"], ids=["reserved", "surrogate"])
def test_a_name_that_would_spoil_the_file_is_refused(tmp_path, name):
    setattr(model := nn.Module(), name, nn.Parameter([1.0]))
    with refused(ExprcError, "bad-argument", "Rename"):
        nn.save(tmp_path / "run", model)
