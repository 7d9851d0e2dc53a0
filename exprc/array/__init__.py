"""`Expr`, which is NumPy's array interface over the graph. It knows the tracer only through `protocol`."""
