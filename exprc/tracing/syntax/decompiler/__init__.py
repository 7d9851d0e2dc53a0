"""Recovers a syntax tree from the bytecode of a function that has no usable source.

`definition` is the entry point, and `bytecode` reads the instructions of each Python version into one form. The package
`structured` proposes the statements that the function was written with, and `equivalence` accepts them if they compile
to the same program. Only such a tree has loops that can be compiled.

Where no proposal is accepted, the code becomes a state machine, which is exact by construction. `control_flow` splits
the instructions into basic blocks. `instructions` runs each block on the symbolic stack of `stack`, with the help of
`variables`, `statements` and `expressions`, which each translate one family of instructions.
"""
