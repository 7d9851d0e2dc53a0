"""This package finds the modules, parameters and buffers that a module holds."""
