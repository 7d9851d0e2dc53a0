"""What the training examples share: their options, the loop with its progress bar, checkpoints and the loss plot."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress

import exprc
from exprc import nn

SAVE_EVERY = 100  # steps


def parser(description: str, name: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps, help="in all, also when resumed (default: %(default)s)")
    parser.add_argument("--gpu", action="store_true", help="train on a Vulkan device")
    parser.add_argument("--f16", action="store_true", help="multiply in float16, with float32 master weights")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in --out")
    parser.add_argument(
        "--out", type=Path, default=Path("build", name), help="for the checkpoint and the plot (default: %(default)s)"
    )
    return parser


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except exprc.ExprcError as error:
        sys.exit(f"error: {error.message}")
    except OSError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. --resume goes on from the last checkpoint.")


def train(
    model: nn.Module, batch_at: Callable[[int], tuple[np.ndarray, np.ndarray]], rate: float, options: argparse.Namespace
) -> None:
    """`batch_at` gives a step's batch from its number alone, so that a resumed run sees the same data."""
    if options.f16:
        model.set_precision(nn.PrecisionProfile.master_weights())
    optimizer, losses = nn.AdamW(model.parameters(), lr=rate), []
    step = nn.train_step(model, nn.cross_entropy, optimizer)
    checkpoint, history = options.out / "checkpoint.safetensors", options.out / "losses.json"
    if options.resume:
        nn.load(checkpoint, model, optimizer)
        losses = json.loads(history.read_text())
    options.out.mkdir(parents=True, exist_ok=True)
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("loss", total=options.steps, completed=len(losses))
        while len(losses) < options.steps:
            optimizer.lr = rate * min((len(losses) + 1) / 20, math.sqrt(100 / (len(losses) + 1)), 1)
            losses.append(float(step(*batch_at(len(losses)))))
            progress.update(task, advance=1, description=f"loss {losses[-1]:.3f}")
            if len(losses) % SAVE_EVERY == 0 or len(losses) == options.steps:
                nn.save(checkpoint, model, optimizer)
                history.write_text(json.dumps(losses))
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(range(1, len(losses) + 1), losses, linewidth=1)
    axes.set(xlabel="step", ylabel="cross-entropy", title=f"Training loss of {type(model).__name__}")
    figure.savefig(options.out / "loss.png", dpi=120)
    print(f"wrote {checkpoint} and {options.out / 'loss.png'}", file=sys.stderr)
    model.eval()
