"""`nn.train_step`, as the manual has it."""

from collections.abc import Callable

from bench import training
from exprc import CpuEngine, nn


def build(threads: int, target: str | None) -> Callable[[], float]:
    return step_on(CpuEngine(threads, target))


def step_on(engine: CpuEngine) -> Callable[[], float]:
    batch = training.batch()
    model = nn.GPT(training.VOCABULARY, training.TIME, training.WIDTH, training.LAYERS, training.HEADS, engine=engine)
    tensors = model.state_dict()
    for name, array in training.weights():
        engine.write(tensors[name], array)
    optimizer = nn.AdamW(model.parameters(), training.LEARNING_RATE, weight_decay=training.WEIGHT_DECAY)
    step = nn.train_step(model, nn.cross_entropy, optimizer)
    return lambda: float(step(*batch))
