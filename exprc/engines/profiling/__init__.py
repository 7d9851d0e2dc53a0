"""Times the kernels of one plan, and holds them against the limits of the machine, for a jitted function's `profile`.

timing.py       runs a plan on copies of what it writes, and gives a `StepProfile` for each kernel and host step
stopwatch.py    holds the times, which each engine's executables add to
work.py         counts a launch's bytes and floating-point operations
limits.py       turns those counts into the least time that a device could take
cpu_limits.py   measures the CPU's rates with the loops of `limit_loops.py`. The benchmark uses it too
gpu_limits.py   measures a GPU's rates
"""
