"""A host call is a call that has no formula, so that the real function runs on real arrays."""
