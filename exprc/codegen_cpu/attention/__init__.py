"""This package schedules the attention form and writes its LLVM IR."""
