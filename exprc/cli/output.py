"""The commands print their tables through the console that is made here."""

from rich.console import Console


def plain_console() -> Console:
    """Make a console that prints text as it is: `exprc[models]` and `:smile:` are not markup."""
    return Console(markup=False, emoji=False, highlight=False)
