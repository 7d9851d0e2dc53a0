"""Reads the file of `exprc generate --prompts`, and writes each answer as one line."""

import json
import re
import sys
from pathlib import Path

from exprc.errors import ArgumentError, LimitError, unreadable
from exprc.nn.pretrained.extra import require

MAX_FILE_BYTES = 1 << 26

# With a second code page of one byte a character to choose from, chardet takes short Western text for that one.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp932", "euc_jis_2004", "gb18030", "big5hkscs", "euc_kr"),
)
_ASCII_LINES = re.compile(rb"^[\x01-\x7f]*(?:\n|\Z)", re.MULTILINE)
_FOREIGN_WORD = re.compile(rb"[\xc0-\xff]{6}")  # No Western word has six accented letters in a row.


def one_line(text: str) -> str:
    """Return the text as a JSON string on one line. JSON itself would leave Unicode's own line breaks unescaped."""
    if not (sys.stdout.encoding or "").lower().startswith("utf"):
        return json.dumps(text)
    return re.sub("[\x85\u2028\u2029]", lambda match: json.dumps(match[0])[1:-1], json.dumps(text, ensure_ascii=False))


def read_prompts(path: Path, encoding: str | None = None) -> dict[str, str]:
    """Return the file's prompts, each under the words that locate it in a message. Blank lines are left out."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(data) > MAX_FILE_BYTES:
        raise LimitError("file-limit", f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MB.")
    text = _decoded(path, data, encoding)
    lines = (line.lstrip("\ufeff") for line in re.split("\r\n|\r|\n", text))  # Joined files each keep their BOM.
    found = {f"{path}, line {number}: ": line for number, line in enumerate(lines, 1) if line.strip()}
    if not found:
        raise ArgumentError("empty-prompt", f"{path} has no prompts.")
    return found


def _decoded(path: Path, data: bytes, given: str | None) -> str:
    advice = "Save it as UTF-8, or name its encoding with --encoding."
    encoding = given or _detected(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ArgumentError("bad-option", f"there is no encoding {encoding!r}. Try one like cp1250.") from None
    except UnicodeError as error:
        raise ArgumentError("bad-text", f"{path} cannot be read as {encoding} ({error}). {advice}") from None
    if "\0" in text:
        raise ArgumentError("bad-text", f"{path} is not text: read as {encoding}, it has null characters. {advice}")
    if not given and encoding == "cp1252" and _FOREIGN_WORD.search(data):
        raise ArgumentError("bad-text", f"{path} seems to be in the code page of another alphabet. {advice}")
    if not (given or encoding.startswith(("utf", "ascii"))):
        print(f"{path} is not Unicode, and is read as {encoding}. If that is wrong, use --encoding.", file=sys.stderr)
    return text


def _detected(data: bytes) -> str:
    guess = require("chardet").detect(
        _ASCII_LINES.sub(b"", data),  # They say nothing of the encoding, and would outweigh the lines that do.
        max_bytes=MAX_FILE_BYTES,
        include_encodings=_ENCODINGS,
        no_match_encoding="cp932",  # chardet does not recognise Shift-JIS in text that is all kana.
        compat_names=False,
    )
    # chardet names no encoding for what it takes to be binary data, such as "%PDF" or one word in UTF-16.
    return guess["encoding"] or json.detect_encoding(data)
