"""This package is `scan-exprs`: it finds the kernels that some code uses, and compiles them into a registry.

`sources` runs the code, and collects the launches of every plan that it makes. For an *anchor*, which declares a call
without making it, `anchor_runs` makes that call on an engine without data. `jobs` works out which variants of those
kernels the registry needs, and `building` compiles and writes them. `catalogue` stands in for the source "exprc".
"""

__traceable__ = True  # jit sees into the functions of this package
