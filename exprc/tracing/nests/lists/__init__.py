"""Compiles lists and deques. They live in the kernel's own memory, where one from outside is copied.

`storage.py` makes lists, and reads and writes their items, and `copies.py` copies one from outside. `methods.py` has
the rules for their methods and operators. Those that need a loop, and `heapq`, are Python in `library.py`.
"""
