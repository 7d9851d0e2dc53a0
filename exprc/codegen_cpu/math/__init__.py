"""This package emits vector math functions, such as exp and sin, as inline LLVM IR.

Each function takes float32 or float64 vectors of any power-of-two length, is within 3 ULP over the whole range on
every target, and treats NaN, infinities and signed zeros as C99 does. A lane's result depends on the target, but
never on the other lanes or on how many there are. The emitted code may branch and loop.

`functions.py` lists the functions by name, and `narrow.py` converts to and from the floats of 8 and 16 bits.
"""
