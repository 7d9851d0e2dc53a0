"""The CPU engine runs plans as threaded machine code."""
