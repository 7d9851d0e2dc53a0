"""`Generator`, with its defaults."""

from collections.abc import Callable

from bench.serving import prompts
from exprc import CpuEngine
from exprc.serving import Generator


def build(
    threads: int, target: str | None, model: str, count: int, length: int, new: int, quantize: str | None = None
) -> Callable[[], list[list[int]]]:
    generator = Generator(model, engine=CpuEngine(threads, target), quantize=quantize)

    def generate() -> list[list[int]]:
        requests = [generator.submit(prompt, new, stop_tokens=()) for prompt in prompts(count, length)]
        generator.run()
        return [request.tokens for request in requests]

    return generate
