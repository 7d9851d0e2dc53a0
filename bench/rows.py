"""The rows of the table and their bars."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bench.operations import Case

GEOMETRIC_MEAN_BAR = 1.3


@dataclass(frozen=True)
class Row:
    template: str  # the title, with a place for the sizes
    operation: str
    bar: float  # the least that the fastest peer's time over exprc's may be
    awkward_sizes: Mapping[str, int]  # no multiple of any vector or tile
    sizes: Mapping[str, int] = field(default_factory=dict)  # where not the operation's defaults
    in_mean: bool = True

    def case(self, awkward: bool) -> Case:
        return Case(self.operation, self.awkward_sizes if awkward else self.sizes)

    def title(self, awkward: bool) -> str:
        return self.template.format(self.case(awkward).dimensions)


_LARGE = {"size": 4093 * 4099}
_MEDIUM = {"size": 4093 * 1021}
_GRID = {"rows": 4093, "cols": 1021}

ROWS = (
    Row("a*b + c, {}", "multiply_add", 0.95, {"size": 65521}, sizes={"size": 65536}),
    Row("a*b + c, {}", "multiply_add", 1.5, _LARGE),
    Row("a*b + c, {}, into an array", "multiply_add_into", 0.95, _LARGE),
    Row("tanh-GELU, {}", "gelu", 1.3, _MEDIUM),
    Row("SwiGLU, {}", "swiglu", 0.95, _MEDIUM),
    Row("Black-Scholes, {}", "black_scholes", 1.5, _MEDIUM),
    Row("softmax {}, last axis", "softmax", 1.3, _GRID),
    Row("softmax {}, first axis", "softmax_first_axis", 1.2, _GRID),
    Row("LayerNorm {}, last axis", "layer_norm", 0.95, _GRID),
    Row("LayerNorm {}, first axis", "layer_norm_first_axis", 0.95, _GRID),
    Row("sum(x*y), {}", "dot", 0.95, _LARGE),
    Row("AdamW step in place, {}", "adamw", 0.95, _MEDIUM),
    Row("matmul {}", "matmul", 0.95, {"rows": 1021, "inner": 1019, "cols": 1031}),
    Row("linear + bias + GELU, {}", "linear_gelu", 1.0, {"rows": 509, "inner": 769, "cols": 3067}),
    Row("GEMV 1×{}", "gemv", 0.95, {"inner": 769, "cols": 50261}),
    Row("causal attention, {}", "causal_attention", 2.0, {"batch": 11, "rows": 1021, "cols": 61}),
    Row("prefix scan, {}", "prefix_scan", 1.0, {"batch": 7, "heads": 5, "dk": 29, "steps": 1021}, in_mean=False),
)
