"""Runs the GPT's training step and `nn.save` in this checkout and in another, each in a process of its own."""

import argparse
import contextlib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.contenders import SUBJECT
from bench.environment import ROOT
from bench.options import Options, parse_options, positive
from bench.processes import ContenderError, Process
from bench.report import table
from bench.safety import saving

TIME_BAR, MEMORY_BAR = 1.05, 1.10  # the most that this checkout's figure over the other's may be
SAVING_ALLOWANCE = 32_000_000  # bytes, beyond the largest tensor
CHECKED_STEPS = 4


def _root_for(checkout: str, folder: Path) -> Path:
    """A folder with this benchmark, and with the exprc of another folder or of a commit."""
    folder.mkdir()
    (folder / "bench").symlink_to(ROOT / "bench")
    if (package := Path(checkout, "exprc")).is_dir():
        (folder / "exprc").symlink_to(package.resolve())
        return folder
    archive = subprocess.run(["git", "archive", "--end-of-options", checkout, "exprc"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise ContenderError(f"{checkout} is neither a checkout of exprc nor a commit")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def _ratio_line(title: str, ours: float, theirs: float, ratio: float, bar: float) -> list[str]:
    return [title, f"{ours:.1f}", f"{theirs:.1f}", f"{ratio:.3f}", f"≤ {bar:.2f}", "yes" if ratio <= bar else "NO"]


def _step_lines(roots: Sequence[Path], options: Options) -> list[list[str]]:
    """Both sides compile into an empty cache, so that neither's peak lacks the compiler's."""
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(Process(SUBJECT, options, root / "cache", root)) for root in roots]
        first_steps = np.array([side.prepare_program("bench.safety.step", (), CHECKED_STEPS) for side in sides])
        losses, pools = first_steps[:, :, 0], first_steps[:, -1, 1] / 1e6
        if not np.allclose(*losses, rtol=1e-4):
            raise ContenderError(f"the losses differ: {losses[0]} here, and {losses[1]} there")
        milliseconds = np.empty((2, options.rounds))
        for number in range(options.rounds):
            for place in (number % 2, 1 - number % 2):
                milliseconds[place, number] = sides[place].time() * 1e3
        resident = [side.peak_bytes() / 1e6 for side in sides]
    # A slow spell of the machine falls on both turns of a round, so the rounds' ratios vary less than the times.
    ratio = np.median(milliseconds[0] / milliseconds[1])
    return [
        _ratio_line("training step of a GPT, ms", *np.median(milliseconds, axis=1), ratio, TIME_BAR),
        _ratio_line("its resident peak, MB", *resident, resident[0] / resident[1], MEMORY_BAR),
        _ratio_line("its pool's peak, MB", *pools, pools[0] / pools[1], MEMORY_BAR),
    ]


def _saving_line(roots: Sequence[Path], options: Options) -> list[str]:
    added = []
    for root in roots:
        with Process(SUBJECT, options, root / "cache", root) as side:
            added += side.prepare_program("bench.safety.saving", (root / "model.safetensors",), 1)
    (ours, theirs), bar = added, saving.LARGEST_BYTES + SAVING_ALLOWANCE
    title = f"added by saving {saving.MODEL_BYTES / 1e6:.0f} MB, MB"
    figures = [f"{ours / 1e6:.1f}", f"{theirs / 1e6:.1f}", f"{ours / theirs:.3f}" if theirs else "–"]
    return [title, *figures, f"≤ {bar / 1e6:.1f} MB", "yes" if ours <= bar else "NO"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.safety", description=__doc__)
    parser.add_argument("--against", required=True, metavar="CHECKOUT", help="a folder that holds exprc/, or a commit")
    parser.add_argument("--rounds", type=positive, default=41, help="interleaved rounds (default: %(default)s)")
    parser.add_argument("--markdown", action="store_true", help="print a Markdown table")
    given = parser.parse_args(arguments)
    options = parse_options([f"--rounds={given.rounds}"])
    with tempfile.TemporaryDirectory() as folder:
        try:
            roots = [_root_for(str(ROOT), Path(folder, "ours")), _root_for(given.against, Path(folder, "theirs"))]
            lines = [*_step_lines(roots, options), _saving_line(roots, options)]
        except ContenderError as error:
            parser.exit(1, f"error: {error}\n")
    print(f"threads: {options.threads}; rounds: {options.rounds}\n")
    print(table(["Figure", "Here", given.against, "Ratio", "Bar", "Met"], lines, given.markdown, text_columns=[0]))


if __name__ == "__main__":
    main()
