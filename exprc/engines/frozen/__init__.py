"""This package runs graphs that read frozen tensors, whose elements never change.

`storage.py` holds such a tensor's one copy. `binding.py` gives a plan the folds and panels that `passes/frozen/` has
chosen for it.
"""
