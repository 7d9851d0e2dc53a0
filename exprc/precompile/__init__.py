"""This package is `scan-exprs`: it finds the kernels that some code uses, and compiles them into a registry.

A `recipe` holds the command's arguments. `sources` runs the code, and collects the launches of every plan that it
makes. For an *anchor*, which declares a call without making it, `anchor_runs` makes that call on an engine without
data. `catalogue` stands in for the sources "exprc" and "exprc:core". `jobs` works out which variants of those kernels
the registry needs, `compiling` builds them meanwhile, and `building` writes them.
"""

__traceable__ = True  # jit sees into the functions of this package
