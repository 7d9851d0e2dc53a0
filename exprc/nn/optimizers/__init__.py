"""Optimizers update parameters from their gradients."""
