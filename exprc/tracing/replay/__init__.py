"""Records a rerun, and compiles the recording into a *replay*: a function that runs none of the user's Python.

A recording is Python text in three parts, and a replay runs them in this order:

    v0 = args[0]                        # the prologue reads *sources* (sources.py) ...
    if not (v0.shape == c1): break      # ... and tests *guards* (guards.py)
    s2 = c3(v0)                         # the *steps* launch kernels and call NumPy (steps.py)
    v4.state = s2                       # the *ending* makes the stores and builds the result (ending.py)

`break` gives up: the call goes back to the dispatcher, and nothing has changed. `recording.py` holds the three parts,
`number_tape.py` records Python's arithmetic on traced numbers, and `codegen.py` writes the function.
"""
