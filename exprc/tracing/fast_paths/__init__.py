"""This package has rules for functions that are host steps in general, but have a much quicker way in a common case.

    order_statistics.py   takes medians of a few elements each, and one quantile of a whole array
    small_systems.py      solves many small linear systems side by side

Their kernels are unrolled for one size, so they are not used where kernels go into a registry or come from one.
"""
