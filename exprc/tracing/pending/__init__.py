"""Array operations that wait to be fused, and what runs them when their values are needed."""
