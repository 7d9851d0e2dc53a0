"""This package multiplies a few rows by a matrix that is decoded as it is read, such as one of quantised weights.

Such an operand is a formula with index arithmetic: a scale for each 32 weights, two weights in each byte, or a layout
in panels. That arithmetic repeats, so it is done while scheduling and never by the kernel:

1. `indices.py` evaluates it for every column and every step of the depth.
2. `tiling.py` puts the columns and the steps in memory's order, and cuts them into blocks that all look alike.
3. `block.py` unrolls the operand over one block, into vector instructions that read at constant offsets. A join is
   decided there, a byte that holds two weights is read once, and a scale that terms share moves out of their sum.
4. `integers.py` moves the block's integer arithmetic to lanes of 32 bits.
5. `writer.py` writes the loops around the block, and `schedule.py` sizes them.

Nothing here knows any format of weights. A formula that does not repeat is left to the other variants.
"""
