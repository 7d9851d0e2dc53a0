"""The CPU code generator: kernels to LLVM IR, and the native runtime that runs them."""
