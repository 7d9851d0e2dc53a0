"""Draws the README's chart from the tables in docs/performance.md: `python -m bench.chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
AHEAD, BEHIND, INK = "#2a6fb0", "#b5b5b5", "#222222"


def column(page: str, first_heading: str, heading: str) -> dict[str, str]:
    """Of the table that starts with `first_heading`, by each row's first cell."""
    (lines,) = re.findall(rf"^\| {first_heading} \|.*?(?=\n\n|\Z)", page, re.MULTILINE | re.DOTALL)
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines.splitlines())
    return {row[0].replace("\\", ""): row[headings.index(heading)] for row in rows}


def draw(page: str) -> Figure:
    ratios, peers = column(page, "Row", "Ratio"), column(page, "Row", "Fastest peer")
    rows = sorted((float(ratios[name]), name, peer) for name, peer in peers.items() if peer)
    figure = Figure((8, 0.27 * len(rows) + 1), layout="constrained")
    axes, values = figure.subplots(), [ratio for ratio, _, _ in rows]
    bars = axes.barh([name for _, name, _ in rows], values, 0.7, color=[AHEAD if x >= 1 else BEHIND for x in values])
    labels = [f"{ratio:.2f}× {peer}" for ratio, _, peer in rows]
    axes.bar_label(bars, labels, padding=4, fontsize=9, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=":", zorder=0)
    axes.set(xlim=(0, max(values) * 1.3), ylim=(-0.6, len(rows) - 0.4))
    axes.set_xlabel("exprc's speed over that of the fastest peer on each row")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0, labelsize=9)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"svg.hashsalt": "exprc", "svg.fonttype": "none"}):
        draw((DOCS / "performance.md").read_text("utf-8")).savefig(
            DOCS / "speed.svg", metadata={"Date": None, "Creator": None}
        )
