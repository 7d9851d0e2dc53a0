"""A *serial kernel* is a loop nest that one thread runs in order, with branches and with run-time bounds.

`kernel.py` defines its statements, `builder.py` writes them, and `recipes.py` says how its values become Python's.
"""
