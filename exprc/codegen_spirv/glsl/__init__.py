"""This package writes the GLSL that all kernel forms share. Its `.glsl` files hold the math functions."""
