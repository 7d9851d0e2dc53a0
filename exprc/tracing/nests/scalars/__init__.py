"""Gives the operators and functions on single numbers the meaning that they have in Python and in NumPy."""
