"""Fusion cuts a graph into groups of nodes, each of which becomes one kernel.

`partition.py` decides where to cut, from the estimates of `costs.py`. `groups.py` says what one kernel can legally
hold, and `demands.py` keeps track of where each node is read.
"""
