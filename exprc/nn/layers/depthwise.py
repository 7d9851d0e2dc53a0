"""This module has the depthwise convolution, in which each output channel reads one channel of the image."""

from exprc.dsl import Expr


def depthwise(windows: Expr, weight: Expr) -> Expr:
    """Return the convolution that has a group for each channel, as (batch, channels · multiplier, *positions).

    `windows` has shape (batch, channels, *positions, *places), and `weight` is (channels · multiplier, 1, *places).
    """
    rank = weight.ndim - 2
    batch, channels, *positions = windows.shape[:-rank]
    places = tuple(range(-rank, 0))
    filters = weight[(slice(None), 0, *[None] * rank)]
    if weight.shape[0] == channels:
        return (windows * filters).sum(places)
    by_channel = filters.reshape(channels, weight.shape[0] // channels, *filters.shape[1:])
    return (windows[:, :, None] * by_channel).sum(places).reshape(batch, weight.shape[0], *positions)
