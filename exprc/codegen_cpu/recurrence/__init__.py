"""This package schedules the recurrence form and writes its LLVM IR."""
