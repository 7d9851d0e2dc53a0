"""Gives Python's own operations their meaning under the tracer.

`instrument/` rewrites a function so that each of its operations calls a function of `hooks.py`. While a call is traced,
the hook passes the operation on to one of these modules:

    variables.py           globals, closure cells and imports
    attributes.py          `owner.name`
    attribute_stores.py    `owner.name = value`
    containers.py          subscripts, `len` and `in`
    container_methods.py   methods such as `append` and `get`
    operators.py           operators and truth tests, which `operator_table.py` lists
    operator_methods.py    operators that the user's classes define
    formatting.py          f-strings, `%` and printing
    iteration.py           loops and unpacking
    calls.py               calls, with `visibility.py` for Python functions and `rules/` for built-in ones

`classes.py` looks attributes up on classes for all of them. Each does what CPython would, in the same order, and guards
what it reads from outside. Whatever it cannot do exactly, it leaves to Python as unseen code.
"""
