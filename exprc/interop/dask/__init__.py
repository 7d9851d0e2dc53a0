"""This package runs a graph on Dask arrays, as a task of fused kernels for each chunk.

Dask schedules, spills and retries the tasks. `arrays.py` decides which nodes become Dask arrays, and `tasks.py` gathers
the nodes between those into a `Formula`, which is what a worker runs.
"""
