"""NumPy's interface on expressions: what its dispatch brings here, and stand-ins for what it does not."""
