"""Makes the instrumented copy of a function, in which each operation is a call of a hook.

The copy is made from the syntax tree, because `sys.settrace` cannot substitute values, and an interpreter of bytecode
would put the semantics of each Python version into the tracer.
"""
