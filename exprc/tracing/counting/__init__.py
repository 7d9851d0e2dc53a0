"""This package has the rules for `np.bincount` and `np.histogram`, which no formula alone can answer.

A bincount's length and a histogram's edges may depend on the data, so each rule first settles those, and then adds the
counting to the pending work as a scatter. A call that a rule does not take is left to NumPy, as a host step.

    operands.py    says which arrays kernels can count
    bincount.py    finds the length, and has a replay check it
    histogram.py   has NumPy make the edges, and finds each element's bin
"""
