"""Python runs this at the start of each program that a test starts, unless the test takes `usual_collection`.

Collecting garbage takes a fifth of a short program's time, and most of that is at its exit.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
