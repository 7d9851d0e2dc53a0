"""A scan reports how far it is through a `Progress`."""

import sys
import warnings


class Progress:
    """This one shows no progress. A subclass shows the progress in a log or on a terminal."""

    def scanned(self, place: str, files: int) -> None:
        """The launches of this place have been found, and so far this many files have to be compiled."""

    def compiled(self, done: int, total: int) -> None:
        """The scan has ended, and `done` of the `total` files have been compiled."""

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


class LoggedProgress(Progress):
    """This one prints a line at each tenth of a long build, for output that goes to a file or a pipe."""

    def compiled(self, done: int, total: int) -> None:
        has_passed_a_tenth = done * 10 // total > (done - 1) * 10 // total
        if has_passed_a_tenth and total >= 100:
            print(f"compiled {done} of {total}", file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        print(f"warning: {message}", file=sys.stderr, flush=True)
