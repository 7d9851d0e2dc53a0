"""This package holds all that differs between operating systems. No other file asks which system it runs on.

`SYSTEM` is the one that this process runs on. `interface.py` says what each system provides, `posix.py` has Linux and
macOS, and `windows.py` has Windows. `abi.py` has what generated code must know of each.
"""

import sys

from exprc.system.interface import System

SYSTEM: System
if sys.platform == "win32":
    from exprc.system.windows import Windows

    SYSTEM = Windows()
else:
    from exprc.system.posix import Linux, MacOS

    SYSTEM = MacOS() if sys.platform == "darwin" else Linux()
