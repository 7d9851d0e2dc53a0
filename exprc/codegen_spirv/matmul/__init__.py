"""This package schedules the matmul form and writes its GLSL."""
