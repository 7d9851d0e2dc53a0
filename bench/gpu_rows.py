"""The main table's rows on a GPU, beside PyTorch on the same card."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import exprc
from bench.check import Reference
from bench.contenders import Call, collect_results
from bench.contenders.with_exprc import ExprcOnGpu
from bench.contenders.with_torch import Eager
from bench.operations import Case
from bench.rows import Row

BANDWIDTH_BAR = 0.8  # of PyTorch's copy, for the rows that memory limits
MATMUL_BAR = 0.6  # of PyTorch's speed, with TF32 off
CALLS = 20  # between waits, so that the device stays busy


@dataclass(frozen=True)
class GpuRow:
    title: str
    seconds: float
    peer_seconds: float
    share: float  # of the yardstick's speed
    yardstick: str
    bar: float


class _EagerOn(Eager):
    def __init__(self, device: str) -> None:
        super().__init__(torch.get_num_threads(), None)
        torch.set_float32_matmul_precision("highest")
        self.device = torch.device(device)

    def upload(self, array: Any) -> torch.Tensor:
        return super().upload(array).to(self.device)

    def wait(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)


def measure_gpu_rows(
    engine: exprc.GpuEngine, torch_device: str, rows: Sequence[Row], awkward: bool, rounds: int
) -> Iterator[GpuRow]:
    ours, peer = ExprcOnGpu(engine), _EagerOn(torch_device)
    for row in rows:
        case = row.case(awkward)
        reference, moved = Reference(case), case.bytes_read + case.bytes_written
        copied = [torch.zeros(moved // 8, device=peer.device) for _ in range(2)]
        calls = [(_checked(ours.bind(case), case, reference), ours.wait)]
        calls += [
            (_checked(peer.bind(case), case, reference), peer.wait),
            (Call(torch.Tensor.copy_, copied), peer.wait),
        ]
        samples = [[_seconds(*each) for each in calls] for _ in range(rounds + 1)]
        seconds, peer_seconds, copy_seconds = map(statistics.median, zip(*samples[1:], strict=True))
        if case.flops > moved:
            yield GpuRow(row.title(awkward), seconds, peer_seconds, peer_seconds / seconds, "PyTorch", MATMUL_BAR)
        else:
            yield GpuRow(row.title(awkward), seconds, peer_seconds, copy_seconds / seconds, "its copy", BANDWIDTH_BAR)


def _checked(call: Call | None, case: Case, reference: Reference) -> Call:
    assert call is not None
    returned = call.function(*call.arguments)
    results = [call.arguments[index] for index in case.operation.written] if returned is None else [returned]
    on_host = tuple(each.cpu() if isinstance(each, torch.Tensor) else each for each in results)
    reference.check(collect_results(case, call, on_host))
    return call


def _seconds(call: Call, wait: Callable[[], None]) -> float:
    call.function(*call.arguments)  # This pays for the card's switch between Vulkan and PyTorch's driver.
    wait()
    start = time.perf_counter()
    for _ in range(CALLS):
        call.function(*call.arguments)
    wait()
    return (time.perf_counter() - start) / CALLS
