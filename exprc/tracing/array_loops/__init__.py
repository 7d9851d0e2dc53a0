"""*Rolls* a `for` or a `while` over whole arrays: makes it one loop of the graph, whatever its number of trips.

The loop's body is traced *speculatively*, on placeholders for what changes from trip to trip, and all that the trace
did is then undone. Where the body tests data, each way through it is traced as a *path*, and the paths become branches.

Python still runs a trip where the graph cannot: the first, if it changes the type of a variable, and any that fails or
takes a path which could not be traced. Such a trip has had no effect in the graph, so Python runs the whole of it.

    rolling.py      decides which trips the graph runs and which Python does, and is the way in
    outlines.py     makes a function of the loop's body, and `sequences.py` says what a `for` goes through
    trips.py        traces one path, with `numbers.py` for Python's numbers and `host_calls.py` for NumPy's own code
    windows.py      reads and writes a slice that moves from trip to trip
    checkpoints.py  undoes a trace, and finds the attributes, items and lists that it has changed
    forms.py        describes the values in those places and in the variables
    exploring.py    finds the paths, and what the loop must carry
    assembling.py   makes the loop's node of them, once `sharing.py` has checked which variables share an array
    results.py      runs the node, and gives Python what the loop leaves behind
"""
