"""These passes leave to a loop's trips only the work that has to be done in order.

A product of a few rows reads a whole matrix for little arithmetic. So where a loop has one on each trip, and the next
trip does not wait for it, the trips' rows are put together into one tall product:

- `hoisting.py` does that before the loop, for a product that reads no carry, such as that of a recurrent cell's input;
- `sinking.py` does it after the loop, for one that no carry reads, such as an output's or a weight's gradient;
- `lifting.py` has what both need: the value of a body's node on all trips at once.

`counted.py` takes a loop apart for those. Two more passes speed up the trips on a CPU: `weights.py` lays out the
matrices of the products that stay, and `rows.py` brings a trip's rows into the cache.
"""
