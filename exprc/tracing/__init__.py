"""`jit`: runs a function's own Python on lazy arrays, and replays it where that is proven to do the same.

A call of a jitted function runs at one of three *levels*:

- A *rerun* executes the user's Python under a `Tracer`. Array operations give *lazy arrays* and collect as *pending
  work*, which is *flushed*, that is fused and launched, when Python needs a value or the call ends. A rerun is the
  definition of a jitted call, and is right without any guard.
- A *replay* executes no Python of the user's. It is a generated function, recorded during a rerun, that checks
  *guards* on all that the rerun read from outside, launches the same kernels, and repeats the rerun's *effects*.
- A *plain* call executes the undecorated function on real arrays, where tracing would cost more than fusion saves.

Other terms:

- A *real* value is one that the undecorated function would have. A *proxy*, such as a lazy array, stands in for one.
- A *local* object was made by the running call. Any other is *outside* state: an argument, a global, an attribute.
- A *source* is the Python expression by which a replay reads a value from outside, such as `args[0].weight`.
- A *dry run* is a rerun that changes nothing outside the call. `explain` and `fullgraph` make one.
- A *formula* is an operation's definition as a graph. A *host step* is a call of NumPy's that has no formula but only
  computes, so that a replay can repeat it between kernels.
- *Unseen code* is code that the tracer cannot follow. It must never meet a proxy, so a *barrier* comes before it, which
  flushes the pending work, applies the effects, and puts real values wherever that code could look.

A call passes through these modules, roughly in this order:

    jit.py              defines the object that the user calls
    dispatcher.py       picks the level, using `arguments.py` and `costs.py`, and keeps the replays
    plain.py            runs a plain call
    traced_call.py      runs a rerun from its arguments to its result
    tracer.py           holds the state of one rerun, and is what all the parts below talk to
    syntax/             finds a function's syntax tree, from its source or its bytecode, and compiles a tree
    python/             rewrites the tree so that each operation calls a hook, and gives each hook Python's semantics
    array_calls/        adds an array operation to the pending work, if it has a formula
    counting/           does that for `np.bincount` and `np.histogram`, once it has settled their length or edges
    fast_paths/         does that for the common cases of some host steps
    loops/              chooses how each loop runs, and runs it as a serial kernel where that is best
    nests/              compiles a loop or a function that works on elements to such a kernel
    array_loops/        makes a loop over whole arrays one node of the graph
    host_calls/         makes host steps, and calls unseen code
    pending/            keeps the pending work, flushes it, and gets a lazy array's values for Python
    limits.py           ends the recording, or turns the call plain, where tracing goes too far
    effects.py          holds back stores to outside state
    replay/             records guards and steps, and generates the replay
    sizes/              records a replay that serves any lengths and integers, once those have varied
    values/             defines the proxies, and tracks the local objects

Beside them, `explanation.py` is what `explain` returns, `profiling/` times a dry run's kernels for `profile`,
`error_codes.py` gives NumPy's exceptions exprc's codes, `errstate.py` reads `np.errstate`, `frames.py` works on
Python's stack, and `rollback.py` undoes assignments to layers.
"""
