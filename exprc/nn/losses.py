"""This module has the losses. They are float32, or float64 for such inputs."""

from typing import Any

import numpy as np

from exprc import dsl
from exprc.dsl import Expr, stop_gradient
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.nn.dtypes import is_float


def mse_loss(input: Any, target: Any, mask: Any = None, *, reduction: str = "mean") -> Expr:
    """Return the mean of the squared differences between two arrays of one shape.

    `mask` gives each element a weight, and 0 leaves it out. With a `reduction` of "sum" or "none", return the sum or
    each element's loss in place of the mean.
    """
    x, target = _wide(input), dsl.leaf(target)
    if x.shape != target.shape:  # broadcasting (n, 1) against (n,) would train on a wrong loss in silence
        raise ShapeError("shape-conflict", f"mse_loss: the input has shape {x.shape}, and the target {target.shape}.")
    errors, weights = x - target.astype(x.dtype), _weights(mask, x)
    return _reduced((errors if weights is None else dsl.select(weights == 0, 0, errors)) ** 2, weights, reduction)


def cross_entropy(
    input: Any,
    target: Any,
    mask: Any = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Expr:
    """Return the mean cross-entropy of logits, whose last axis has the classes.

    `target` has a class's index for each item, or a probability for each logit. `mask` gives each item a weight, and 0
    leaves it out, as does an index of `ignore_index`. With a `reduction` of "sum" or "none", return the sum or each
    item's loss in place of the mean.
    """
    logits, target = _wide(input), dsl.leaf(target)
    is_dense = is_float(target.dtype)
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError("bad-probability", f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    if target.dtype == bool:
        raise DTypeError("bad-ids", "cross_entropy takes integer classes or float probabilities, not bool.")
    if not logits.ndim or target.shape != (logits.shape if is_dense else logits.shape[:-1]):
        raise ShapeError(
            "shape-conflict",
            f"cross_entropy: logits of shape {logits.shape} need integer classes of shape {logits.shape[:-1]} or "
            f"probabilities of their own shape, not {target.dtype} of shape {target.shape}.",
        )
    shifted = logits - stop_gradient(logits.max(-1, keepdims=True))
    surprises = dsl.log(dsl.exp(shifted).sum(-1, keepdims=True)) - shifted  # each is -log(probability)
    weights, classes = _weights(mask, logits[..., 0]), logits.shape[-1]
    if is_dense:
        losses = dsl.select(target == 0, 0, surprises) * target.astype(logits.dtype)
    else:
        target = target.astype(np.int64)
        weights = (target != ignore_index).astype(logits.dtype) * (1 if weights is None else weights)
        # Indexing checks the range. A negative class would count from the end, so it is moved past that.
        checked = dsl.arange(classes)[dsl.select(weights == 0, 0, dsl.select(target < 0, classes, target))]
        losses = dsl.select(dsl.arange(classes) == checked[..., None], surprises, 0)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing / classes * surprises
    return _reduced(losses.sum(-1), weights, reduction)


def _wide(value: Any) -> Expr:
    x = dsl.leaf(value)
    return x if x.dtype in (np.float32, np.float64) else x.astype(np.float32)


def _weights(mask: Any, items: Expr) -> Expr | None:
    """Return the mask in the shape and dtype of `items`, or None if there is no mask."""
    if mask is None:
        return None
    weights = dsl.leaf(mask)
    if weights.ndim != items.ndim:
        raise ShapeError(
            "shape-conflict", f"the mask has shape {weights.shape}, and needs an axis for each of {items.shape}."
        )
    return weights.astype(items.dtype).broadcast_to(items.shape)


def _reduced(losses: Expr, weights: Expr | None, reduction: str) -> Expr:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError("bad-reduction", f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
    losses = losses if weights is None else dsl.select(weights == 0, 0, losses * weights)
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    return losses.mean() if weights is None else losses.sum() / weights.sum()
