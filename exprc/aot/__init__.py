"""Where compiled kernels are kept."""
