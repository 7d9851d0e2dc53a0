"""`jit`: runs a function's own Python on lazy arrays, and replays it where that is proven to do the same."""
