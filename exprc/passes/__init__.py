"""The passes from a graph to a plan, which every backend shares. `driver` lists them in order."""
