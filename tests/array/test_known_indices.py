import numpy as np
import pytest

import exprc
from tests.helpers import assert_same

CODES = np.arange(256, dtype=np.uint8)
TABLE = np.arange(16.0) ** 2


@pytest.mark.parametrize(
    "index",
    [
        lambda codes: np.stack([codes & 15, codes >> 4]),
        lambda codes: (codes // 16).astype(np.int64),
        lambda codes: codes.astype(np.int8) % 16,
        lambda codes: np.arange(100) // 7,
        lambda codes: np.arange(61, dtype=np.int32) >> 2,
        lambda codes: np.arange(5) // 9,
        lambda codes: codes.astype(np.int8) >> 4,
    ],
)
def test_indices_that_stay_in_range_read_what_numpy_reads(index):
    assert_same(exprc.jit(lambda table, codes: table[index(codes)])(TABLE, CODES), TABLE[index(CODES)])


@pytest.mark.parametrize(
    "index",
    [
        lambda codes: codes & 16,
        lambda codes: codes >> 3,
        lambda codes: codes % 17,
        lambda codes: np.stack([codes & 15, codes // 15]),
        lambda codes: codes.astype(np.int8) & -2,
        lambda codes: (codes.astype(np.int8) >> 4).astype(np.uint8),
        lambda codes: np.arange(113) // 7,
    ],
)
def test_indices_that_leave_the_range_raise_at_their_line(index):
    @exprc.jit
    def read(table, codes):
        try:
            return table[index(codes)]
        except IndexError:
            return None

    assert read(TABLE, CODES) is None


def test_a_mask_or_a_divisor_that_is_an_argument_may_change():
    repeat = exprc.jit(lambda table, times: table[np.arange(32) // times])
    mask = exprc.jit(lambda table, codes, bits: table[codes & bits])
    for number in (2, 4, 3, 15):
        assert_same(repeat(TABLE, number), TABLE[np.arange(32) // number])
        assert_same(mask(TABLE, CODES, number), TABLE[CODES & number])
    with pytest.raises(IndexError):
        mask(TABLE, CODES, 31)
