"""This package has the vocabulary of expressions, and everything else that a layer is written with.

Building an expression checks its shapes and dtypes, and `compute` fuses and runs it. `exprc.nn` and `exprc.serving` use
no other part of the compiler, so your own layers can do whatever theirs do.
"""

from exprc.array.expr import Expr
from exprc.array.functions import (
    abs,
    arange,
    astype,
    broadcast_to,
    ceil,
    clip,
    concat,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    full,
    isfinite,
    isinf,
    isnan,
    leaf,
    log,
    log1p,
    log2,
    log10,
    max,
    min,
    normal,
    ones,
    pad,
    pow,
    reshape,
    round,
    rparam,
    rsqrt,
    scatter,
    scatter_add,
    select,
    sigmoid,
    sign,
    sin,
    sqrt,
    stack,
    swapaxes,
    tan,
    tanh,
    transpose,
    trunc,
    uniform,
    windows,
    zeros,
)
from exprc.array.protocol import builds as _builds
from exprc.array.protocol import engine_in_trace, is_tracing, never_plain, sealed, untraced
from exprc.array.tensor_ref import TensorRef, tensors_in
from exprc.dsl.assignments import all_true, track_assignments
from exprc.dsl.assumptions import gather_in_range, only_moves
from exprc.dsl.computing import compute, compute_into, compute_reduce, explain
from exprc.dsl.convolutions import transposed_convolution
from exprc.dsl.data_movement import clone, col2im, gather_rows, im2col, outer_col, rearrange_3d, slice_rows
from exprc.dsl.gradient_rounding import measure_rounded_gradients, round_gradient
from exprc.dsl.gradients import call_with_backward, custom_grad, stop_gradient, with_gradients
from exprc.dsl.matrix_views import (
    batch,
    batch_col,
    batch_mod,
    batched_matmul,
    col,
    col_broadcast,
    col_reduce_max,
    col_reduce_sum,
    grouped_reduce_max,
    grouped_reduce_sum,
    matmul,
    matmul_with_bias,
    rotate_half,
    row,
    row_access,
    row_broadcast,
    row_gather,
    row_mod,
    row_reduce_max,
    row_reduce_sum,
)
from exprc.dsl.recurrences import scan
from exprc.dsl.scans import scan_prefix_outer, scan_suffix_outer
from exprc.engines.cpu.engine import shared_engine
from exprc.engines.engine import ComputeEngine
from exprc.engines.records import InitSpec
from exprc.engines.tensor import Tensor, freeze_tensor, place_together
from exprc.support.forks import new_lock
from exprc.tracing.jit import jit

__traceable__ = True  # jit sees into the functions of this package

# The vocabulary: each of these builds an expression from its arguments alone.
__all__ = [
    "abs",
    "arange",
    "astype",
    "batch",
    "batch_col",
    "batch_mod",
    "batched_matmul",
    "broadcast_to",
    "ceil",
    "clip",
    "clone",
    "col",
    "col2im",
    "col_broadcast",
    "col_reduce_max",
    "col_reduce_sum",
    "concat",
    "cos",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "full",
    "gather_rows",
    "grouped_reduce_max",
    "grouped_reduce_sum",
    "im2col",
    "isfinite",
    "isinf",
    "isnan",
    "leaf",
    "log",
    "log1p",
    "log2",
    "log10",
    "matmul",
    "matmul_with_bias",
    "max",
    "min",
    "normal",
    "ones",
    "outer_col",
    "pad",
    "pow",
    "rearrange_3d",
    "reshape",
    "rotate_half",
    "round",
    "row",
    "row_access",
    "row_broadcast",
    "row_gather",
    "row_mod",
    "row_reduce_max",
    "row_reduce_sum",
    "rparam",
    "rsqrt",
    "scan_prefix_outer",
    "scan_suffix_outer",
    "scatter",
    "scatter_add",
    "select",
    "sigmoid",
    "sign",
    "sin",
    "slice_rows",
    "sqrt",
    "stack",
    "swapaxes",
    "tan",
    "tanh",
    "transpose",
    "trunc",
    "uniform",
    "windows",
    "zeros",
]
for _name in __all__:
    _builds(globals()[_name])

__all__ += ["Expr", "compute", "compute_into", "compute_reduce", "explain", "scan"]
# A layer can import these from here as well as from the root package.
__all__ += ["ComputeEngine", "InitSpec", "Tensor", "custom_grad", "jit", "stop_gradient"]
# These are for layers that keep state or write their own gradients, and for training steps.
__all__ += [
    "TensorRef",
    "all_true",
    "call_with_backward",
    "engine_in_trace",
    "freeze_tensor",
    "gather_in_range",
    "is_tracing",
    "measure_rounded_gradients",
    "never_plain",
    "new_lock",
    "only_moves",
    "place_together",
    "round_gradient",
    "sealed",
    "shared_engine",
    "tensors_in",
    "track_assignments",
    "transposed_convolution",
    "untraced",
    "with_gradients",
]
