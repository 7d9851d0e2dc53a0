"""This package is the IR that the passes produce and that every code generator reads.

A kernel (`kernel.py`, the file to read first) says what to compute at each point of some loops. A launch (`launch.py`)
gives a kernel its loops and arrays. The other files analyse and rewrite launches in ways that hold on every backend.
"""
