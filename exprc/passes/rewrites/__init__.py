"""A rewrite takes a graph and gives another that computes the same results.

A new rewrite is a file here and a line in `passes/driver.py`. `rules.py` shows how to write one.
"""
