"""Keeps the *pending work*: the array operations that wait to be fused, and what runs them when values are needed.

    work.py             holds the pending work of a call, and chooses whether kernels or NumPy run it
    operands.py         takes an operation's arguments apart
    lifting.py          gives the expression that stands for an array
    inputs.py           tracks the real arrays that the work reads and writes
    requirements.py     tests for the errors that depend on values, such as an index out of range
    concretization.py   gets the values of a lazy array for Python

Kernels run the work through `flush.py`, which uses `outputs.py` for the new arrays, `layouts.py` for their memory
order, `launching.py` for the plan, and `dask_results.py` for what depends on a Dask array. NumPy runs it through
`eager.py`. `masks.py` helps to choose between the two where the work is under a mask.
"""
