"""Finds the kernels that code uses, and writes a registry of them."""
