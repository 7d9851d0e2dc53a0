"""Compiles lists, deques, dicts and sets. They live in the kernel's own memory, where one from outside is copied.

`storage.py` makes lists, and reads and writes their items, and `copies.py` copies one from outside. `methods.py` has
the rules for their methods and operators. `tables.py` has those for dicts and sets, which are lists of entries.
`texts.py` reads strings.
"""
