"""This package runs the reductions over sliding windows: depthwise convolutions, pooling, and their gradients.

A launch does not say that it has windows. `slides.py` finds them in its strides, and `terms.py` finds which of the
kernel's values belong to a pixel of the image, and which to a place of the window. A task evaluates the first kind once
for a block of the image, padding and all, into scratch (`staging.py`). The loops that sweep the block then have no
test and no mask. They sum over the places of each window (`over_places.py`), or for the gradient of the weights over
the windows at each place (`over_positions.py`).
"""
