"""This package schedules the scan form and writes its GLSL."""
