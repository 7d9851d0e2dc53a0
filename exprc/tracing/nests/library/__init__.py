"""Has Python for those functions of CPython and NumPy that need a loop. A nest compiles it as if it were its own.

    lists.py        the methods of lists, and `heapq`
    ordering.py     `sorted`, `min` and `max` with a key, and `bisect`
    integers.py     `pow` with a modulus
    tables.py       dicts and sets
    vectors.py      NumPy's functions of vectors, such as `np.sort` and `np.nonzero`
    markers.py      the calls in these that mean something else to the compiler

Each function gives just what the original would. Where that raises an error, Python resumes and calls the original.
"""

import types


def is_own(function: object) -> bool:
    return type(function) is types.FunctionType and function.__globals__.get("__package__") == __name__
