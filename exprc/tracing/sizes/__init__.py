"""Records a *sized replay*, which serves arrays of other lengths and integers of other values than it was traced with.

A length is a constant until it has been seen to vary. A call that then finds no replay is traced once more, as a dry
run in which each such length is a symbol (`support/symbolic.py`). The user's code sees traced numbers for them, and the
builders and the passes see sizes, so all that any of them relies on becomes a guard. Whatever that dry run cannot do
only abandons it, and the call is traced for its own sizes alone.

    history.py          remembers which lengths have varied, and decides when a sized trace is worth trying
    tracer.py           makes the dry run
    symbols.py          gives arrays and integers their symbols, and converts between sizes and traced numbers
    numpy_integers.py   says where one of NumPy's integers may be a size too
    flush.py            plans the dry run's work, and records it
    table.py            gives a replay the executables for its call's sizes
"""
