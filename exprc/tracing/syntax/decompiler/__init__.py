"""Recovers a syntax tree from the bytecode of a function that has no usable source.

`bytecode` reads the instructions of each Python version into one form. `instructions` translates one basic block on the
symbolic operand stack of `stack`, `control_flow` lays the blocks out, and `definition` is the entry point.
"""
