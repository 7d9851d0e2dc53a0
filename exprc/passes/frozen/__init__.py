"""These passes move work on frozen arrays, which never change, out of a graph, so that it is done only once.

`folding.py` finds the formulas to compute ahead, `panels.py` chooses how each array lies in memory, and
`specialising.py` rewrites the graph to read the results. None of them sees data, which is left to `engines/frozen/`.
"""
