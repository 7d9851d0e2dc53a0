"""Writes the table at the end of docs/numpy.md. Run `python tools/write_coverage.py`."""

from pathlib import Path

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numpy_api import creation, dispatch
from exprc.array.numpy_api.table import implementations
from exprc.ir.graph.elementwise.op_table import OPS

PAGE = Path(__file__).parent.parent / "docs/numpy.md"
MARK = "<!-- Written by tools/write_coverage.py -->\n"


def page() -> str:
    ufuncs = [name for name in OPS if isinstance(getattr(np, name, None), np.ufunc)]
    rows: dict[str, list[str]] = {"Ufuncs": ufuncs, "Functions": [], "`np.linalg`": []}
    for function in implementations():
        is_linalg = getattr(np.linalg, function.__name__, None) is function
        kind = "Ufuncs" if isinstance(function, np.ufunc) else "`np.linalg`" if is_linalg else "Functions"
        rows[kind].append(function.__name__)
    reductions = [f"{ufunc.__name__}.reduce" for ufunc in dispatch.REDUCTIONS]
    rows["Ufuncs' methods"] = [*reductions, "add.accumulate", "add.at", "subtract.at", "outer"]
    rows["Makers"] = [function.__name__ for function in creation.MAKERS]
    shared = {name for name in vars(Expr) if hasattr(np.ndarray, name) and not name.startswith("_")}
    rows["An array's members"] = list(shared - {"item", "tolist"})  # which give Python's values
    rows["`scipy.special`"] = list(dispatch.SCIPY_OPS)
    lines = [f"| {title} | `{' '.join(sorted(names))}` |\n" for title, names in rows.items()]
    return "".join([PAGE.read_text("utf-8").partition(MARK)[0], MARK, "\n| Kind | Names |\n|---|---|\n", *lines])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
