"""Finds the kernels that code uses, and writes a registry of them."""

__traceable__ = True  # jit sees into the functions of this package
