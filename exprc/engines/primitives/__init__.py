"""Primitives are the named operations that every engine has, such as `engine.matmul`. Users may register more.

As in docs/kernels.md, a *kernel* in this package is one implementation of a primitive, and not a kernel of the IR.
`methods.py` has the built-in ones, `table.py` picks a kernel for a call, and `calling.py` runs it.
"""
