"""A file of prompts, and the lines that answer it."""

import json
import re
import sys
from pathlib import Path

from exprc.errors import ArgumentError, LimitError, unreadable

MAX_FILE_BYTES = 1 << 26


def one_line(text: str) -> str:
    """JSON leaves Unicode's own line breaks as they are."""
    if not (sys.stdout.encoding or "").lower().startswith("utf"):
        return json.dumps(text)
    return re.sub("[\x85\u2028\u2029]", lambda match: json.dumps(match[0])[1:-1], json.dumps(text, ensure_ascii=False))


def read_prompts(path: Path) -> dict[str, str]:
    """By where each is. Blank lines are left out."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(data) > MAX_FILE_BYTES:
        raise LimitError("file-limit", f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MB.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        if json.detect_encoding(data) != "utf-8":
            raise ArgumentError("bad-text", f"{path} has bytes that are not Unicode. Save it as UTF-8.") from None
        print(f"{path} is not Unicode, so it is read as Windows-1252.", file=sys.stderr)
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ArgumentError("bad-text", f"{path} is not a text file.")
    lines = (line.lstrip("\ufeff") for line in re.split("\r\n|\r|\n", text))  # joined files each keep their mark
    if not (found := {f"{path}, line {number}: ": line for number, line in enumerate(lines, 1) if line.strip()}):
        raise ArgumentError("empty-prompt", f"{path} has no prompts.")
    return found
