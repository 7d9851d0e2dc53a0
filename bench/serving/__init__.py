"""The decode and prefill rows. A module's `build` gives a call that continues some prompts and returns the tokens."""

MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}


def prompts(count: int, length: int) -> list[list[int]]:
    """They repeat, so that the next tokens are no near ties, which bfloat16 arithmetic could break another way."""
    return [[1000 + 10 * number + place % 2 for place in range(length)] for number in range(count)]
