"""The GPU engine's cost to the host and, where there is a card that PyTorch can use, its speed beside PyTorch's."""

import argparse
import sys
from collections.abc import Sequence

import exprc
from bench import gpu_host
from bench.check import WrongResultError
from bench.options import positive
from bench.report import table
from bench.rows import ROWS


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", help="a Vulkan device's index or a part of its name")
    add("--torch-device", default="cuda", help="the same card, as PyTorch names it (default: %(default)s)")
    add("--rounds", type=positive, default=7, help="interleaved rounds a row (default: %(default)s)")
    add("--awkward", action="store_true", help="sizes that are no multiple of a vector, such as 4093×1021")
    add("--markdown", action="store_true", help="print Markdown tables")
    options = parser.parse_args(arguments)
    engine = exprc.GpuEngine(options.device)
    print(f"{engine!r}\n\n{_host_table(engine, options)}\n", flush=True)
    print(_speed_table(engine, options))


def _host_table(engine: exprc.GpuEngine, options: argparse.Namespace) -> str:
    headings = [
        "Replayed plan",
        "Dispatches",
        "Submissions",
        "Call, µs",
        "Runtime, µs",
        "Runtime a dispatch",
        "Bar",
        "Met",
    ]
    lines = [
        [
            cost.title,
            str(cost.dispatches),
            f"{cost.submissions:g}",
            *(f"{x * 1e6:.1f}" for x in (cost.call_seconds, cost.runtime_seconds, each, gpu_host.BAR_SECONDS)),
            "yes" if each <= gpu_host.BAR_SECONDS and cost.submissions == 1 else "NO",
        ]
        for cost in gpu_host.measure_host_costs(engine, 6 * options.rounds)
        for each in [cost.runtime_seconds / cost.dispatches]
    ]
    return table(headings, lines, options.markdown, [0])


def _speed_table(engine: exprc.GpuEngine, options: argparse.Namespace) -> str:
    if engine._gpu.runtime.adapter.kind == "software":
        return "No speeds: this is a software device, whose times say nothing of a GPU's."
    import torch

    from bench.gpu_rows import measure_gpu_rows

    if not torch.get_device_module(torch.device(options.torch_device)).is_available():
        return (
            f"No speeds: PyTorch has no device {options.torch_device!r} to compare with. --torch-device names another."
        )
    lines = [
        [
            row.title,
            *(f"{seconds * 1e3:.3g}" for seconds in (row.seconds, row.peer_seconds)),
            f"{row.share:.2f} of {row.yardstick}",
            f"{row.bar:g}",
            "yes" if row.share >= row.bar else "NO",
        ]
        for row in measure_gpu_rows(engine, options.torch_device, ROWS, options.awkward, options.rounds)
    ]
    return table(["Row", "exprc, ms", "PyTorch, ms", "Speed", "Bar", "Met"], lines, options.markdown, [0])


if __name__ == "__main__":
    try:
        main()
    except (exprc.ExprcError, WrongResultError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
