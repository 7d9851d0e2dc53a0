"""An engine holds tensors and runs graphs on one device.

The top of this package is what all engines share. `engine.py` is the interface that users see, `runner.py` plans a
graph and caches its executable, and `backend.py` says what a device must supply. `cpu/` and `gpu/` each have a backend,
`custom/` lets other packages add an engine, and `primitives/` has the named operations such as `engine.matmul`.
"""
