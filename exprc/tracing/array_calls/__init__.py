"""Turns a call of an array operation, such as `x + y` or `np.sum(x)`, into pending work.

    operations.py         is the entry point, and falls back on `host_calls/` where an operation has no formula
    array_call.py         holds the state of one call
    formulas.py           builds its formula
    foreign_operands.py   decides whether it may be fused on another library's arrays
    results.py            makes lazy arrays of its results, laid out as NumPy's would be
    queueing.py           adds it to the pending work

`samples.py` asks NumPy what it would do, `mask_indices.py` turns masks into indices under a gradient, and
`temporaries.py` tells where NumPy would write a result over an operand. `matrix_products.py` picks the products that
NumPy does faster.
"""
