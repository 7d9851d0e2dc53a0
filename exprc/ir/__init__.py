"""This package is the intermediate representation: graphs of nodes, and the kernels and plans they become."""
