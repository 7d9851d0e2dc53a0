"""Times whole networks and their layers against ONNX Runtime and PyTorch. Run it as `python -m bench.networks`.

A row of `rows.py` names a *workload*, which is a module with two functions. Each runs in a process of its own, and
imports only the library that it needs.

- `expect(folder, *arguments)` gives an `Expected`. It may leave files in `folder`, such as weights and exports. All of
  that is kept under build/ until the source of the workload or of an architecture among its arguments changes.
- `build(threads, target, contender, folder, *arguments)` gives the call to time, which returns an array or a tuple.
"""
