"""Prints the lines that EXPRC_DEBUG and the other switches ask for on standard error, and makes reports printable."""

import sys

from exprc.config import read_settings

_IN_ASCII = str.maketrans({"×": "x", "·": "*", "…": "...", "²": "^2"})


def say(topic: str, text: object) -> None:
    print(f"[{topic}] {text}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Return the text with ASCII for what standard output cannot encode, so that `print` does not raise.

    Output that is redirected on Windows is in a legacy code page, and many of those lack even "×".
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text


def report_memory(tag: str, pool_stats: object) -> None:
    if read_settings().memory_stats:
        say("mem", f"{tag} {pool_stats}")
