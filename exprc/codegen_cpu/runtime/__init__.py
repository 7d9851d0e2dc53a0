"""This package is the native side of running a plan: the launcher, the thread pool and the memory pool.

All three are generated as LLVM IR, like the kernels, so exprc needs no C extension. `structs.py` has the records that
they share with Python, and `native.py` loads them.
"""
