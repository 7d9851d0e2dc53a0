"""What Python's own operations do under the tracer. Rewritten code reaches them through `hooks`."""
