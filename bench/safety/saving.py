"""For a worker: `nn.save` of a model of 200 MB, and how far that raises the resident memory."""

from collections.abc import Callable
from pathlib import Path

from bench.worker import resident_bytes
from exprc import CpuEngine, nn

WIDTH, LAYERS = 2048, 12
LARGEST_BYTES = 4 * WIDTH * WIDTH
MODEL_BYTES = LAYERS * (LARGEST_BYTES + 4 * WIDTH)


def build(threads: int, target: str | None, path: Path) -> Callable[[], int]:
    model = nn.MLP((WIDTH,) * (LAYERS + 1), engine=CpuEngine(threads, target))

    def save() -> int:
        before = resident_bytes("VmRSS")
        nn.save(path, model)
        return resident_bytes("VmHWM") - before

    return save
