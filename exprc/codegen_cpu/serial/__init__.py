"""Generates serial kernels, and the runtime that makes one a function of Python's.

`writer.py` writes a kernel. `entry.py`, `objects.py` and `lists.py` write the runtime, which `native.py` loads.
`records.py` lays out what they share.
"""
