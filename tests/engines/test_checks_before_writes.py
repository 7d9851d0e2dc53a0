"""A call that writes in place raises for a bad index or exponent, and has then changed nothing."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from exprc import BoundsError, dsl, jit, nn
from tests.helpers import assert_equal, floats, refused, whole
from tests.precompile.registry_folders import launches_of, write_source

TABLE, START = whole(5, 3, seed=1), whole(4, 3, seed=2)
GOOD, BAD = np.int64([0, 4, -5, 2]), np.int64([0, 4, 5, 2])


def bad_index():
    return refused(BoundsError, "index-out-of-range")


def on_device(engine, array):
    """A tensor that a kernel has made, so that the host does not know its values."""
    return dsl.compute(engine, dsl.leaf(array) + 0)


@pytest.mark.parametrize("ids_in", ["array", "tensor", "result"])
@pytest.mark.parametrize("out_in", ["array", "tensor"])
def test_compute_into_leaves_its_output(engine, ids_in, out_in):
    given = {"array": np.copy, "tensor": engine.from_matrix, "result": lambda ids: on_device(engine, ids)}
    out = given[out_in](START)
    for ids in (BAD, GOOD, -BAD - 1):
        before, update = np.array(out), dsl.leaf(out) - dsl.leaf(TABLE)[dsl.leaf(given[ids_in](ids))]
        if ids is GOOD:
            assert_equal(dsl.compute_into(engine, update, out), before - TABLE[ids])
            continue
        with bad_index():
            dsl.compute_into(engine, update, out)
        assert_equal(out, before)


def test_indices_from_a_running_sum_are_checked_first(engine):
    out = engine.from_matrix(START)
    with bad_index():
        dsl.compute_into(engine, dsl.leaf(TABLE)[dsl.leaf(np.int64([0, 4, 1, -3])).cumsum()], out)
    assert_equal(out, START)
    dsl.compute_into(engine, dsl.leaf(TABLE)[dsl.leaf(np.int64([0, 4, -1, -2])).cumsum()], out)
    assert_equal(out, TABLE[[0, 4, 3, 1]])


def test_an_output_that_needs_no_index_is_left_too(engine):
    counter, out = engine.from_matrix(np.int32(3)), engine.from_matrix(START)
    with bad_index():
        dsl.compute_into(engine, (dsl.leaf(counter) + 1, dsl.leaf(TABLE)[BAD]), (counter, out))
    assert_equal(counter, np.int32(3))
    assert_equal(out, START)


@pytest.mark.parametrize("scatter", [dsl.scatter, dsl.scatter_add])
def test_a_scatter_writes_none_of_its_rows(engine, scatter):
    out = engine.from_matrix(TABLE)
    with bad_index():
        dsl.compute_into(engine, scatter(out, BAD, START), out)
    assert_equal(out, TABLE)


def test_an_unsigned_index_does_not_count_from_the_end(engine):
    out = engine.from_matrix(START)
    with bad_index():
        dsl.compute_into(engine, dsl.leaf(TABLE)[np.uint64([0, 1, 2, 2**64 - 1])], out)
    assert_equal(out, START)


def test_a_negative_exponent_leaves_the_output(engine):
    out = engine.from_matrix(np.int32([2, 3]))
    with refused(ValueError, "negative-power"):
        dsl.compute_into(engine, dsl.leaf(out) ** dsl.leaf(np.int32([2, -1])), out)
    assert_equal(dsl.compute_into(engine, dsl.leaf(out) ** dsl.leaf(np.int32([2, 0])), out), np.int32([4, 1]))


def test_indices_may_come_from_what_the_same_call_writes(engine):
    places, table = nn.Parameter(engine.from_matrix(np.float32([0, 1]))), nn.Parameter(engine.from_matrix(TABLE))

    @jit(engine=engine)
    def advance(slot, step):
        places[slot] = places[slot] + step
        table[places.astype(np.int64)] = 7

    expected = TABLE.copy()
    for last in (3, 3, 4):  # a trace that fails, and then a replay
        with bad_index():
            advance(np.int64([1]), np.float32([9]))
        advance(np.int64([1]), np.float32([last]) - np.asarray(places.data)[1:])
        expected[[0, last]] = 7
        assert_equal(places.data, np.float32([0, last]))
        assert_equal(table.data, expected)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("ids_in", ["array", "result"])
def test_a_layers_bad_id_stops_a_functions_writes_and_stores(engine, writes, ids_in):
    embedding, total = nn.Embedding(5, 3, engine=engine), np.zeros((4, 3), np.float32)
    engine.write(embedding.weight.data, TABLE)
    state = SimpleNamespace(calls=0, rows=None)

    @jit(engine=engine)
    def look_up(ids, total):
        rows = embedding(ids)
        state.calls += 1
        if writes:
            total += rows
        return rows

    given = np.copy if ids_in == "array" else lambda ids: on_device(engine, ids)
    for done in range(3):
        with bad_index():
            look_up(given(BAD), total)
        assert state.calls == done
        assert_equal(total, TABLE[GOOD % 5] * (done * writes))
        assert_equal(look_up(given(GOOD % 5), total), TABLE[GOOD])


@pytest.mark.parametrize("labels_in", ["array", "result"])
def test_a_bad_label_changes_nothing_of_a_training_run(engine, labels_in, tmp_path):
    model = nn.Sequential(nn.BatchNorm(3, engine=engine), nn.Dropout(0.5), nn.Linear(3, 5, engine=engine))
    optimizer = nn.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = nn.train_step(model, nn.cross_entropy, optimizer)
    given = np.copy if labels_in == "array" else lambda labels: on_device(engine, labels)

    def saved():
        nn.save(tmp_path / "run.safetensors", model, optimizer)
        return {name: array.tobytes() for name, array in load_file(tmp_path / "run.safetensors").items()}

    step(floats(4, 3), given(GOOD % 5))  # which makes the optimizer's state
    step = nn.train_step(model, nn.cross_entropy, optimizer)
    for _ in range(3):  # a trace that fails, and then replays
        before = saved()
        with bad_index():
            step(floats(4, 3), given(BAD))
        assert saved() == before
        step(floats(4, 3), given(GOOD % 5))
        assert saved() != before


def test_the_row_primitives_still_skip(engine):
    out = engine.from_matrix(TABLE)
    engine.scatter_add_rows(out, engine.from_matrix(np.int64([9, 1, -1, 1])), engine.from_matrix(START))
    expected = TABLE.copy()
    expected[1] += START[1] + START[3]
    assert_equal(out, expected)


def test_numpy_code_keeps_the_writes_before_a_bad_index_that_it_computes(engine):
    @jit
    def function(x, ids):
        x += 1
        x[ids + 1] = 0

    tensor, expected = engine.from_matrix(TABLE), TABLE
    for _ in range(3):  # a trace, and then replays
        function(tensor, engine.from_matrix(np.int64([0])))
        with bad_index():
            function(tensor, engine.from_matrix(np.int64([4])))
        expected = np.where(np.arange(5)[:, None] == 1, np.float32(1), expected + 2)
        assert_equal(tensor, expected)


def test_a_scan_finds_every_kernel_that_a_bad_index_meets(engine, tmp_path, monkeypatch):
    source = """
        @exprc.anchor(exprc.Spec((7, 3)), exprc.Spec(2, "int64"))
        def clear(table, ids):
            table[ids] = 0
    """

    @jit
    def clear(table, ids):
        table[ids] = 0

    found, plans = launches_of(write_source(tmp_path, source)), []
    table = engine.from_matrix(TABLE)
    monkeypatch.setattr("exprc.engines.runner.plan_collectors", [plans])
    with bad_index():
        clear(table, engine.from_matrix(BAD))
    assert_equal(table, TABLE)
    assert {x.kernel for plan in plans for x in plan.launches} <= {x.kernel for x in found}
