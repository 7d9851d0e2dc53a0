"""The benchmark of networks times only right results, keeps its references, and judges each peer by its own bar."""

import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest

from bench.limits import Machine
from bench.networks import expectations, quantised, tables
from bench.networks.contenders import FLOAT32, LABELS, ONNX_RUNTIME, TORCH
from bench.networks.measuring import Race, Result
from bench.networks.rows import ROWS, Row
from bench.options import parse_options
from bench.rounds import Timings
from exprc import CpuEngine
from tests.stacks import sweep

OPTIONS = replace(parse_options(["--rounds", "1", "--threads", "1"]), contenders=list(LABELS))


def test_each_row_has_a_title_and_a_folder_of_its_own():
    folders = {expectations.folder_for(row.workload, row.arguments) for row in ROWS}
    assert len(folders) == len({row.title for row in ROWS}) == len(ROWS)


def test_a_byte_holds_two_neighbours_with_the_first_in_its_low_half():
    decoded = quantised.decode_int4(np.array([[0x9F, 0x08]], np.uint8), np.array([[1, 0.5]], np.float32))
    assert decoded.tolist() == [[7, 1, 0, -4]]


def test_each_peer_is_judged_by_its_own_bar():
    row = Row("a row", "", (), {TORCH: 1.3, ONNX_RUNTIME: None, FLOAT32: 2.0})
    timings = Timings({"exprc": [0.002], TORCH: [0.0025], ONNX_RUNTIME: [0.001], FLOAT32: [0.004]})
    assert tables.lines(Result(row, timings, fma_share=0.5, memory_share=0.25), OPTIONS) == [
        ["a row", "2.00", "PyTorch", "2.50", "1.25", "1.30", "NO", "50%", "25%"],
        ["", "", "ONNX Runtime", "1.00", "0.50", "–", "–", "", ""],
        ["", "", "exprc in float32", "4.00", "2.00", "2.00", "yes", "", ""],
    ]


@sweep
@pytest.mark.skipif(sys.platform == "win32", reason="the benchmark stops its processes with signals")
def test_a_contender_is_timed_only_if_it_gives_what_is_kept_as_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(expectations, "CACHE", tmp_path)
    row = Row("small", "bench.networks.quantised", (4, 64, 32), {FLOAT32: 1.0})
    with Race(OPTIONS, Machine(1, CpuEngine().target)) as race:
        right = race.measure(row)
        (file,) = tmp_path.glob("*/*")
        kept = expectations.read(file.parent)
        kept.results[0][0, 5] += 0.01
        file.write_bytes(pickle.dumps(kept))
        wrong = race.measure(row)
    assert right.timings.failures == {} and right.ratio(FLOAT32) > 0 and right.fma_share > 0
    assert wrong.timings.samples == {} and "wrong in 1 of 64 places" in wrong.timings.failures["exprc"]
