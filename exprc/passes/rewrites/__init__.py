"""A rewrite takes a graph and gives another that computes the same results."""
