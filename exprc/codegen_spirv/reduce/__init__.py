"""This package schedules the reduce form and writes its GLSL."""
