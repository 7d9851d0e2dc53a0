"""A jitted function's `profile`: `profiler.py` times what a dry run meets, and `profile.py` is the report."""
