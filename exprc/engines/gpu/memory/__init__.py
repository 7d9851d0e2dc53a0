"""This package manages the memory of a GPU engine.

A driver allocates *slabs*, and a pool cuts them into *blocks*. An array is a list of *pages*, each of which is a block
that is no larger than one binding may be. Most arrays have one page.
"""
