"""The elementwise ops, such as `add`, `exp` and `where`. One row holds all the rules of an op.

`op.py` says what a row holds, and `op_table.py` collects the rows by name. A new op is a row in the file of its
family: `arithmetic`, `division`, `exponential`, `trigonometric`, `logic` or `random_bits`. If the row has an expansion,
no code generator needs to know of it, and if NumPy has a ufunc of its name, that ufunc works on expressions.

An op takes complex operands only if `complex_table.py` has a formula for it.
"""
