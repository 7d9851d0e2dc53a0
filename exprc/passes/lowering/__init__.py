"""Lowering turns a fused group of nodes into a kernel and the numbers to launch it with.

`lower.py` walks the group's nodes. It writes instructions with `builder.py`, and follows views with `addressing.py`,
whose indices are the linear expressions of `indices.py`.
"""
