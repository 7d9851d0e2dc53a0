"""Proposes the statements that a function was written with, such as `for`, `while` and `if`.

A proposal may be wrong, and counts only once `decompiler.equivalence` has found that it compiles to the same program.
So these modules pass over whatever the compiler will write again, and need not check what they assume.

`functions` is the entry point. `handlers` finds the `try` statements, `simplifying` undoes the compiler's copies and
idioms, `flow` finds loops and the places where branches meet, and `control` follows the jumps. `operands` translates
the instructions between them, `conditions` combines tests, and `comprehensions` turns loops back into expressions.
"""
