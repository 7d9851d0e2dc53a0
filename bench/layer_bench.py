"""Time one operation or layer on exprc. Needs none of the peers.

python bench/layer_bench.py --op softmax --rows 4096 --cols 1024 --hash
"""

import argparse
import hashlib
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

if not __package__:  # run as a script, which puts this folder on the path instead of its parent
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from bench.check import Reference, WrongResultError
from bench.contenders import collect_results
from bench.contenders.with_exprc import Exprc, ExprcOnGpu
from bench.operations import OPERATIONS, Case
from bench.options import positive
from bench.timing import time_calls
from exprc import ExprcError, GpuEngine

SIZE_NAMES = sorted({name for operation in OPERATIONS.values() for name in operation.sizes})


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    case = Case(options.op, {name: getattr(options, name) for name in SIZE_NAMES if getattr(options, name)})
    if foreign := [name for name in case.overrides if name not in case.operation.sizes]:
        parser.error(f"{case.name} has no --{foreign[0]}; it takes --{', --'.join(case.operation.sizes)}")
    if objection := case.operation.objection(case.sizes):
        parser.error(objection)
    if (options.gpu or options.device) and (options.threads or options.target):
        parser.error("--threads and --target are for the CPU")
    try:
        _measure(case, options)
    except (ExprcError, WrongResultError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _measure(case: Case, options: argparse.Namespace) -> None:
    engine = GpuEngine(options.device) if options.gpu or options.device else None
    contender = ExprcOnGpu(engine) if engine else Exprc(options.threads, options.target)
    call = contender.bind(case)
    assert call is not None
    # The first call is the one checked and hashed: later ones change the state of an update in place.
    results = collect_results(case, call, call.function(*call.arguments))
    Reference(case).check(results)
    digest = _digest(results) if options.hash else None
    del results  # or the timed calls could not reuse its memory

    def run_on_gpu(*arguments: object) -> None:
        with engine.batch():
            call.function(*arguments)

    times = [
        time_calls(run_on_gpu if engine else call.function, call.arguments)
        for _ in range(options.warmup + options.iter)
    ]
    seconds = statistics.median(times[options.warmup :])
    rates = [f"{(case.bytes_read + case.bytes_written) / seconds / 1e9:.1f} GB/s"]
    if case.flops:
        rates.insert(0, f"{case.flops / seconds / 1e9:.1f} GFLOP/s")
    print(f"{case.name} {case.dimensions}: median {seconds * 1e3:.4g} ms, {', '.join(rates)}")
    if engine:
        print(f"on {engine!r}, each call with its wait")
    if digest:
        print(f"hash: {digest}")


def _digest(results: Sequence[np.ndarray]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for result in results:
        digest.update(result.tobytes())
    return digest.hexdigest()


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    defaults = [
        f"  {name:24}" + " ".join(f"--{size} {length}" for size, length in operation.sizes.items())
        for name, operation in OPERATIONS.items()
    ]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["operations and their default sizes:", *defaults]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--op", required=True, choices=OPERATIONS, metavar="NAME", help="one of the operations below")
    for name in SIZE_NAMES:
        add(f"--{name}", type=positive, metavar="N")
    add("--warmup", type=_whole, default=10, metavar="N", help="untimed calls (default: %(default)s)")
    add("--iter", type=positive, default=50, metavar="N", help="timed calls (default: %(default)s)")
    add("--threads", type=positive, metavar="N", help="default: every CPU that this process may use")
    add("--target", help="such as x86-64-v3; default: the best that this machine runs")
    add("--gpu", action="store_true", help="run on a Vulkan device")
    add("--device", help="its index or a part of its name; implies --gpu")
    add("--hash", action="store_true", help="print a digest of the output's bits")
    return parser


if __name__ == "__main__":
    sys.exit(main())
