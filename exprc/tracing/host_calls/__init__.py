"""Makes *host calls*: calls that have no formula, so that the real function runs on real arrays.

    host_steps.py         calls one of NumPy's functions that only computes, so that the call can still be replayed
    step_recording.py     records that for the replay
    constant_folding.py   does it just once, if the operands are constants
    unseen.py             calls any other code, after a barrier

`purity.py` has what is known about NumPy's callables, and `libraries.py` what is known about other libraries' arrays.
"""
