"""This package saves and loads the state of models and optimizers."""
