"""A graph says what to compute, as nodes over whole arrays."""
