"""Finds a function's syntax tree, and rewrites it so that all it does goes through the tracer."""
