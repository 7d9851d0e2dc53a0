"""Generates serial kernels, and the runtime that makes one a function of Python's.

`writer.py` writes a kernel. `entry.py` and `objects.py` write the runtime, and `records.py` lays out what they share.
"""
