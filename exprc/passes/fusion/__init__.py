"""Fusion cuts a graph into groups of nodes, each of which becomes one kernel."""
