"""Thirty functions as NumPy's users write them, unchanged under each compiler: `python -m bench.everyday`."""
