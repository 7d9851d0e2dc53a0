"""*Rolls* a loop: runs all its trips as compiled code, so that none of them is traced.

A loop comes to these modules, roughly in this order:

    rolling.py      is what instrumented code asks before each loop, and before each call of a function that has one
    sites.py        keeps what has been compiled for each loop and function
    choice.py       decides whether a serial kernel is the quickest way to run one
    serial.py       runs such a kernel, and records it for a replay. `passing.py` gives its arguments
    own_lists.py    finds the lists that such a kernel may change
    over_arrays.py  offers a loop that is no work for one thread to `array_loops/`
    outcome.py      is what a rolled loop hands back

`vectorized.py` rolls the loop inside `np.vectorize`, and `predication.py` makes a formula of its function.
"""
