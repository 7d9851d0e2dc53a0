"""Engines: the tensors, primitives and plan cache that all share, and a backend for each device."""
