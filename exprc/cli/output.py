"""How commands print tables."""

from rich.console import Console


def plain_console() -> Console:
    """A console that prints text as it is: `exprc[models]` and `:smile:` are not markup."""
    return Console(markup=False, emoji=False, highlight=False)
