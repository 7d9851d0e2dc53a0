"""This package has weights that are stored as small integers, and the layers of pretrained models that use them."""
