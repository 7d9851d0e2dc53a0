"""Compiles a *nest* to one serial kernel. A nest is a loop, or a whole function with loops, that works on numbers,
elements and small arrays.

The tracer cannot do this, since it sees only the branches that one call takes. So the nest's syntax tree is compiled
as it stands, for the types that its variables have when it starts. Each value has Python's own type and meaning. Where
the kernel cannot do what Python would, as for an integer past 64 bits or an index out of range, it takes an exit before
the statement has changed anything, and Python *resumes* the nest from that statement.

    compiling.py        compiles a nest, and is the way in
    nest.py             holds the state of that work, and makes the exits
    findings.py         keeps what a first attempt finds out too late, such as what a list holds
    values.py           defines what the compiler knows about a value of Python's
    variables.py        keeps values in the kernel's variables, where paths meet
    outside.py          reads what comes from outside, and `reads.py` finds it again on a later call
    syntax/             walks the tree: expressions, calls, statements and loops
    paths.py            splits the code at a branch, or by a value's type, and merges it again
    operations.py       passes each operator on to `scalars/`, `arrays/` or `lists/`, which give it its meaning
    functions.py        does the same for a call of a function that is not the user's
    library/            has Python for the functions that need a loop, such as `sorted`
    host.py             calls NumPy for the rest, and `results.py` takes what that gives
    boxing.py           says how a value becomes a Python object again
    resuming.py         runs the rest of a nest in Python
"""
