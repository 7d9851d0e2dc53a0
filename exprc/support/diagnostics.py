"""Prints the lines that EXPRC_DEBUG and the other environment switches ask for, on standard error."""

import sys

from exprc.config import read_settings


def say(topic: str, text: object) -> None:
    print(f"[{topic}] {text}", file=sys.stderr, flush=True)


def report_memory(tag: str, pool_stats: object) -> None:
    if read_settings().memory_stats:
        say("mem", f"{tag} {pool_stats}")
