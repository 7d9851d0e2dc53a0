"""Times exprc against its peers and against the machine's limits. Run it as `python -m bench`.

To add an operation, write its formula in `formulas.py` and describe its inputs in `operations.py`; a line in
`rows.py` then puts it in the table. To add a library or a device, write a class in `contenders/`.
"""
