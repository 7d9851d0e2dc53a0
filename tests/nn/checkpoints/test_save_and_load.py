"""Checkpoints: a resumed run goes on bit for bit, and a bad file changes nothing."""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from exprc import CpuEngine, ExprcError, nn
from exprc.nn.module import named_tensors
from tests.helpers import assert_close, assert_same, floats, refused
from tests.stacks import slow_on_gpus
from tests.systems import IS_WINDOWS

X, LABELS = floats(6, 4), np.arange(6) % 3


def run(engine, profile="float32", optimizer=nn.AdamW, width=4):
    layers = nn.Linear(4, width, engine=engine), nn.BatchNorm(width, engine=engine), nn.Dropout(0.3, engine=engine)
    model = nn.Sequential(*layers, nn.Linear(width, 3, engine=engine)).set_precision(
        getattr(nn.PrecisionProfile, profile)()
    )
    return model, optimizer(model.parameters(), lr=0.05)


def stepper(model, optimizer):
    return nn.train_step(model, nn.cross_entropy, optimizer, accumulate=2)


def contents(model, optimizer):
    return [
        np.asarray(x.data).tobytes() for x in (*named_tensors(model).values(), *optimizer.state_buffers.values())
    ], optimizer.lr


@pytest.mark.parametrize(
    ("profile", "kind"),
    [
        pytest.param("float32", nn.Muon, marks=slow_on_gpus),
        ("all_float16", nn.Adam),
        pytest.param("bfloat16", nn.SGD, marks=slow_on_gpus),
    ],
)
def test_a_resumed_run_goes_on_bit_for_bit(engine, tmp_path, profile, kind):
    first, second = run(engine, profile, kind), run(engine, profile, kind)
    step, resumed = stepper(*first), stepper(*second)
    first[1].lr = 0.02
    for _ in range(3):
        step(X, LABELS)
    nn.save(tmp_path / "run", *first)
    nn.load(tmp_path / "run", *second)
    assert_same([resumed(X, LABELS) for _ in range(5)], [step(X, LABELS) for _ in range(5)])
    assert contents(*first)[0][:10] == contents(*second)[0][:10] and os.listdir(tmp_path) == ["run"]


def test_a_run_resumes_with_another_count_of_accumulated_calls(tmp_path):
    model = nn.Linear(4, 1, bias=False)
    optimizer, before = nn.SGD(model.parameters(), 1), np.array(model.weight.data)
    for count in (8, 8, 8, 2):
        nn.train_step(model, lambda y, _: y.sum(), optimizer, accumulate=count)(X, LABELS)
        nn.save(tmp_path / "run", model, optimizer)
        nn.load(tmp_path / "run", model, optimizer := nn.SGD(model.parameters()))
    assert_close(model.weight.data, before - X.sum(0))


def test_a_paused_momentum_and_the_files_mode_are_kept(tmp_path):
    first, second = (run(None, optimizer=nn.SGD) for _ in range(2))
    for momentum in (0.9, 0):
        first[1].param_groups[0]["momentum"] = momentum
        nn.train_step(first[0], nn.cross_entropy, first[1])(X, LABELS)
    (path := tmp_path / "run").touch(0o600)
    nn.save(path, *first)
    nn.load(path, *second)
    assert sorted(contents(*first)[0]) == sorted(contents(*second)[0])
    assert IS_WINDOWS or path.stat().st_mode & 0o777 == 0o600  # tests/system tries what Windows has in place of modes.


def test_float8_weights_come_back(tmp_path):
    first, second = (nn.Linear(4, 3, dtype="float8_e4m3fn") for _ in range(2))
    nn.save(tmp_path / "run", first)
    nn.load(tmp_path / "run", second)
    assert np.asarray(second.weight.data).tobytes() == np.asarray(first.weight.data).tobytes()


def test_tied_weights_take_only_equal_values(tmp_path):
    apart, tied = (nn.Sequential(nn.Linear(4, 4, False), nn.Linear(4, 4, False)) for _ in range(2))
    tied[1].weight = tied[0].weight
    nn.save(tmp_path / "run", apart)
    for load in (lambda: nn.load(tmp_path / "run", tied), lambda: tied.load_state_dict(apart.state_dict())):
        with refused(ExprcError, "unexpected-weight", "ties"):
            load()
    tied.load_state_dict({"0.weight": X[:4], "1.weight": X[:4].copy()})
    assert_same(np.asarray(tied[1].weight.data), X[:4])


def test_format_1_opens_whole():
    model, optimizer = run(CpuEngine(), "master_weights")
    nn.load(path := Path(__file__).parent / "formats/1.safetensors", model, optimizer)
    stored, skipped_counts = [array.tobytes() for array in load_file(path).values()], [bytes(4)] * 2
    assert sorted(contents(model, optimizer)[0]) == sorted(stored + skipped_counts)
    assert optimizer.lr == 0.02 and np.isfinite(stepper(model, optimizer)(X, LABELS))


def test_weights_go_to_and_from_other_programs(tmp_path):
    (model, optimizer), (other, _) = run(engine := CpuEngine()), run(engine, "float16")
    nn.save(tmp_path / "ours", model, optimizer)
    weights = {name: array for name, array in load_file(tmp_path / "ours").items() if "/" not in name}
    assert weights.keys() == model.state_dict().keys()
    save_file(weights, tmp_path / "theirs")
    nn.load(tmp_path / "theirs", other)
    assert_same(other[0].weight.data, weights["0.weight"].astype(np.float16))


def test_a_shared_parameter_is_stored_once(tmp_path):
    first, second = (nn.Sequential(layer, layer) for layer in (nn.Linear(2, 2), nn.Linear(2, 2)))
    nn.save(tmp_path / "tied", first)
    nn.load(tmp_path / "tied", second)
    assert len(load_file(tmp_path / "tied")) == 2
    assert_same(second[1].bias.data, first[0].bias.data)


def test_any_damage_is_found_and_changes_nothing(tmp_path):
    nn.save(path := tmp_path / "run", *run(engine := CpuEngine()))
    whole, target = path.read_bytes(), run(engine)
    before = contents(*target)
    flipped = (whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(0, len(whole), 7))
    for damaged in (*flipped, b"", whole[:100], whole[:-1], b"not a checkpoint"):
        path.write_bytes(damaged)
        with pytest.raises(ExprcError, match="run"):
            nn.load(path, *target)
    assert contents(*target) == before


def test_a_wrong_file_is_named_and_changes_nothing(tmp_path, monkeypatch):
    target = run(engine := CpuEngine())
    before, path = contents(*target), tmp_path / "run"
    for saved, code, message in (
        (run(engine, width=5), "weight-shape", r"0.weight .* \(5, 4\)"),
        (run(engine, optimizer=nn.SGD), "wrong-optimizer", "SGD, not of AdamW"),
        (run(engine, "all_float16"), "wrong-optimizer", "another precision"),
        (run(engine)[:1], "wrong-optimizer", "no optimizer"),
        ([run(engine)[0][:3]], "missing-weight", "3.weight"),
        ([nn.Sequential(*run(engine)[0], nn.LayerNorm(3))], "unexpected-weight", "4.bias"),
    ):
        nn.save(path, *saved)
        with refused(ExprcError, code, message):
            nn.load(path, *target)
    with monkeypatch.context() as patch:
        patch.setattr("exprc.nn.checkpoints.saving.FORMAT", 3)
        nn.save(path, *run(engine))
    for where, code in ((path, "newer-format"), (tmp_path, "unreadable-file"), (tmp_path / "none", "unreadable-file")):
        with refused(ExprcError, code):
            nn.load(where, *target)
    assert contents(*target) == before


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "run").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with refused(ExprcError, "cannot-write", "No space"):
        nn.save(tmp_path / "run", nn.Linear(2, 2))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_folder_a_device_or_a_pipe_is_refused_and_left_as_it_is(tmp_path):
    special = "NUL" if IS_WINDOWS else tmp_path / "pipe"
    if not IS_WINDOWS:
        os.mkfifo(special)
    for path in (special, tmp_path):
        with refused(ExprcError, "cannot-write", "Name a file"):
            nn.save(path, nn.Linear(2, 2))
        with refused(ExprcError, "unreadable-file", "Name a file"):
            nn.load(path, nn.Linear(2, 2))
    assert [path.is_fifo() for path in tmp_path.iterdir()] == ([] if IS_WINDOWS else [True])


def test_loading_resets_state_that_was_made_since(tmp_path):
    pair = run(CpuEngine(), "master_weights")
    nn.save(tmp_path / "start", *pair)
    step = stepper(*pair)
    first = [step(X, LABELS) for _ in range(4)]
    for _ in range(61):
        step(X * 1e6, LABELS)
    nn.load(tmp_path / "start", *pair)
    assert_same([step(X, LABELS) for _ in range(4)], first)


def test_a_row_of_skipped_steps_goes_on_in_a_resumed_run(tmp_path, monkeypatch):
    monkeypatch.setattr("exprc.nn.optimizers.optimizer.MAX_SKIPPED_IN_A_ROW", 3)
    model, bad = nn.Linear(4, 1, bias=False), [np.full((1, 4), np.nan, np.float32)]
    first, second = (nn.SGD(model.parameters()) for _ in range(2))
    for _ in range(2):
        first.step(bad)
    nn.save(tmp_path / "run", model, first)
    nn.load(tmp_path / "run", model, second)
    assert second.skipped_steps == 2
    with refused(ExprcError, "not-finite"):
        second.step(bad)
