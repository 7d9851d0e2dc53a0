"""Runs a graph on Dask arrays: fused kernels as tasks for each chunk. Dask schedules, spills and retries them."""
