"""Sets up Python's garbage collector in the processes that are exprc's own. A user's process is left as it is."""

import gc

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def collect_rarely() -> None:
    """Tracing and planning make many objects, and few of them are garbage that only a collection would free."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
