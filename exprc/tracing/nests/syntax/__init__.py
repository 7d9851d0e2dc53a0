"""Walks the syntax tree of a nest. Each class here extends the one before it: expressions, calls, statements, loops."""
