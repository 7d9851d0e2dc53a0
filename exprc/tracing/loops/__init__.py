"""*Rolls* a loop: runs all its trips as compiled code, so that none of them is traced.

rolling.py      is what instrumented code asks before each loop, and before each call of a function that has one
sites.py        keeps what has been compiled for each loop and function
choice.py       decides whether a serial kernel is the quickest way to run one
over_arrays.py  offers a loop that is no work for one thread to `array_loops/`
serial.py       runs such a kernel, and records it for a replay
    passing.py      gives its arguments
    outcome.py      is what a rolled loop hands back
"""
