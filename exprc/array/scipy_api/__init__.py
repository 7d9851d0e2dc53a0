"""This package has the formulas of some of SciPy's functions. `numpy_api` says what a formula is.

SciPy is optional, and exprc never imports it. So the formulas are listed by name, and `lookup` finds one by comparing a
callable with those of the SciPy that the program has itself imported.

    lookup.py    tells which formula a callable has
    special.py   has those of `scipy.special`
    normal.py    has those of the methods of `scipy.stats.norm`
    filters.py   has those of `scipy.ndimage`
"""
