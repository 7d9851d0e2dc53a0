"""Checked constructors of nodes, which follow NumPy's rules. The DSL and the engine's primitives are written with them.

A builder takes nodes, and the numbers and axes that the user passed. It raises the error that the user sees, and
returns a node of `ir/graph/operations.py` or a formula of several. Builders run for every operation of an expression,
so their cost is part of every call of `dsl.compute`.
"""
