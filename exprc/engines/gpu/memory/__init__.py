"""This package manages the memory of a GPU engine."""
