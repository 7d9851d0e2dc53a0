"""The op behind random numbers, which hashes a 64-bit counter and a 64-bit key to 32 bits.

It is Threefry-2x32 with 13 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). That needs only
32-bit additions, rotations and xors, which every device has.
"""

from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import UINT32, UINT64, DType
from exprc.ir.graph.elementwise.op import Make, Op, Term

_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _meaning(counter: Any, key: Any) -> Any:
    def words(wide: Any) -> list[Any]:
        return [np.atleast_1d(part).astype(np.uint32) for part in (wide, wide >> 32)]

    keys = words(key)
    keys.append(keys[0] ^ keys[1] ^ np.uint32(_PARITY))
    x, y = (word + keys[number] for number, word in enumerate(words(counter)))
    for number in range(_ROUNDS):
        turn = _ROTATIONS[number % 8]
        x = x + y
        y = x ^ (y << turn | y >> 32 - turn)
        if number % 4 == 3:
            injection = number // 4 + 1
            x, y = x + keys[injection % 3], y + keys[(injection + 1) % 3] + injection
    return y.reshape(np.broadcast_shapes(np.shape(counter), np.shape(key)))


def _expansion(make: Make, dtype: DType, counter: Term, key: Term) -> Term:
    def words(wide: Term) -> list[Term]:
        return [make.convert(wide, UINT32), make.convert(make("right_shift", wide, 32), UINT32)]

    keys = words(key)
    keys.append(make("bitwise_xor", make("bitwise_xor", *keys), _PARITY))
    x, y = (make("add", word, keys[number]) for number, word in enumerate(words(counter)))
    for number in range(_ROUNDS):
        turn = _ROTATIONS[number % 8]
        x = make("add", x, y)
        y = make("bitwise_xor", x, make("bitwise_or", make("left_shift", y, turn), make("right_shift", y, 32 - turn)))
        if number % 4 == 3:
            injection = number // 4 + 1
            x = make("add", x, keys[injection % 3])
            y = make("add", y, make("add", keys[(injection + 1) % 3], injection))
    return y


ROWS = (
    Op(
        "random_bits",
        arity=2,
        dtype_rule=lambda operands: (UINT64, UINT64, UINT32),
        meaning=_meaning,
        expansion=_expansion,
        cost=60,
    ),
)
