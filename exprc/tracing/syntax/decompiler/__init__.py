"""Recovers a syntax tree from the bytecode of a function that has no usable source.

`definition` is the entry point. `bytecode` reads the instructions of each Python version into one form, and
`control_flow` splits them into basic blocks. `instructions` runs each block on the symbolic stack of `stack`, with the
help of `variables`, `statements` and `expressions`, which each translate one family of instructions.
"""
