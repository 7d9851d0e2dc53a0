"""The store gives engines their compiled code, and compiles only what it cannot find.

An engine describes the code that it needs as a *job* (`cpu_jobs`, `shader_jobs`). `kernel_store` looks for it in
memory, then in the *registries*, which are folders that `scan-exprs` has built, and then in the user's `disk_cache`.
Both kinds of folder hold the files that `entries` describes.
"""
