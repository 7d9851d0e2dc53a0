"""Tensors that are placed together keep their own elements, and their memory goes when the last is dropped."""

import gc

import numpy as np

from exprc import CpuEngine, InitSpec, dsl


def test_tensors_that_share_slabs_do_not_overlap():
    engine = CpuEngine()
    shapes = [(3, 5), (1500, 1000), *[(700 + number, 1001) for number in range(14)]]
    tensors = [engine.create_tensor(shape, dtype=np.int16, init=InitSpec.uninitialized()) for shape in shapes]
    dsl.place_together(tensors)
    for number, tensor in enumerate(tensors):
        engine.write(tensor, np.full(tensor.shape, number, np.int16))
    totals = dsl.compute(engine, tuple([dsl.leaf(tensor).sum() for tensor in tensors]))
    assert [np.asarray(x).item() for x in totals] == [
        number * rows * columns for number, (rows, columns) in enumerate(shapes)
    ]
    starts = np.array([np.asarray(tensor).ctypes.data for tensor in tensors])
    assert not (starts % 64).any() and starts[3] - starts[2] < np.asarray(tensors[2]).nbytes + 64

    del tensors, tensor, totals
    gc.collect()
    assert engine.pool_stats().live_bytes == 0
