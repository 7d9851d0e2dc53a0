"""This package schedules the attention form and writes its GLSL."""
