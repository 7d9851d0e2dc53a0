"""Sources."""

from __future__ import annotations

import keyword


class Unrecordable(Exception):
    """The call does something that a replay could not check or repeat. The argument says what."""


def is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"


def attribute_of(owner: str, name: str) -> str:
    return f"{owner}.{name}" if is_identifier(name) else f"getattr({owner}, bytes({tuple(name.encode())}).decode())"
