"""Rules for built-in functions, which have no Python code that the tracer could see into.

`registry` says what a rule is. A built-in function without a rule is unseen code, so a call of it is right but ends the
recording. A rule must therefore do exactly what its function does, or decline.
"""
