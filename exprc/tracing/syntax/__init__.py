"""Finds the syntax tree of a function, from its source or else from its bytecode, and compiles such a tree again.

Nothing here knows of the tracer. `tracing/python/instrument` rewrites the tree between those two steps.
"""
