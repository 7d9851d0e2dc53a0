"""A fused-expression JIT compiler."""
