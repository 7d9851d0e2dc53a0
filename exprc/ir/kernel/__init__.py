"""A kernel says what to compute at each point of a loop nest, and a launch gives it its sizes."""
