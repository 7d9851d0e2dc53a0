"""This package schedules the matmul form and writes its GLSL. Attention uses its tiling and its panels too."""
