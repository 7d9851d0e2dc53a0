"""This package defines `Expr`, which is NumPy's array interface over the graph.

Its files import each other in one direction. From the bottom up:

- `operands`, `requirements` and `mutation` convert operands to nodes, and give views and writes NumPy's meaning.
- `builder` offers the functions that formulas are written with.
- `numpy_api` holds a formula for each of NumPy's functions.
- `expr` defines `Expr`, which calls all of the above. They name it only in type hints.
- `functions` and `tensor_ref` use `Expr` as any other package does.

The package knows the tracer only through `protocol`.
"""
