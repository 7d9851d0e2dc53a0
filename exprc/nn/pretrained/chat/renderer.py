"""This module runs a chat template in another process.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or from filling the memory.
"""

import contextlib
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path
from typing import IO, Any, cast

from exprc.dsl import new_lock
from exprc.errors import ArgumentError, ExprcError, LimitError
from exprc.nn.pretrained.extra import INSTALL_COMMAND, require
from exprc.system import SYSTEM

MOST_SECONDS = 5.0
MOST_BYTES = 1 << 30
SPARE_CHARACTERS = 1 << 20  # A template may write so many more than twice those of the messages.
_LONGEST_CAUSE = 300
_OLDEST_JINJA = (3, 1, 6)  # The sandboxes of older ones have known ways out.
_TIMED_OUT = 1  # `sandbox.py` ends with this status.


class Renderer:
    """A Renderer starts its process when it is first used, and keeps it for the next time. Any thread may call it."""

    def __init__(self, template: str, place: str) -> None:
        """`place` says where the template is, for error messages."""
        version = require("jinja2").__version__
        if tuple(int(part) for part in version.split(".")[:3] if part.isdecimal()) < _OLDEST_JINJA:
            raise ExprcError("missing-extra", f"Jinja2 {version} is too old to be safe. Run: {INSTALL_COMMAND}")
        self._template, self._place = template, place
        self._lock = new_lock()
        self._sandbox: _Sandbox | None = None

    def render(self, variables: dict[str, Any]) -> str:
        most_characters = 2 * len(json.dumps(variables)) + SPARE_CHARACTERS
        request = {"template": self._template, "variables": variables, "most_characters": most_characters}
        with self._lock:
            sandbox, self._sandbox = self._sandbox, None  # One that is interrupted is dropped, since it owes an answer.
            if sandbox is None or not sandbox.is_usable():
                sandbox = _Sandbox()
            answer = sandbox.ask(request | {"seconds": MOST_SECONDS})
            self._sandbox = sandbox
        if "text" in answer:
            return answer["text"]
        raise self._error(answer["failure"], answer["cause"])

    def _error(self, failure: str, cause: str) -> ExprcError:
        # The template can choose these characters, which must not reach a terminal as its commands.
        cause = "".join(x if x.isprintable() else " " for x in cause[:_LONGEST_CAUSE]).rstrip(". ")
        subject = f"the chat template in {self._place}"
        match failure:
            case "refusal":
                return ArgumentError("chat-refused", f"{subject} refuses these messages: {cause}.")
            case "unsafe":
                return ExprcError("unsafe-chat-template", f"{subject} reaches outside its sandbox: {cause}.")
            case "limit":
                return LimitError("chat-template-limit", f"{subject} was stopped: {cause}.")
        return ExprcError("bad-chat-template", f"{subject} is broken: {cause}.")


class _Sandbox:
    """This is a running `sandbox.py`, which ends when this object does."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py"))]
        # It must find the same Jinja as this process, and not take the files beside the script for modules.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))}
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
            )
        except OSError as error:
            raise ExprcError("no-sandbox", f"cannot start {sys.executable!r} for the chat template: {error}.") from None
        self._owner = os.getpid()
        self._requests, self._answers = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self._end = weakref.finalize(self, _end, self._process, self._owner)
        if not self._answers.readline():
            raise ExprcError("no-sandbox", f"{SYSTEM.command_line(command)} fails, and a chat template runs in that.")
        SYSTEM.limit_memory(self._process.pid, MOST_BYTES)

    def is_usable(self) -> bool:
        """A forked child must not share its parent's pipes."""
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        try:
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
            answer: dict[str, str] = json.loads(self._answers.readline())
        except (OSError, ValueError):
            status = self._process.wait()
            is_late = status == _TIMED_OUT
            cause = f"it runs for over {request['seconds']:g} s" if is_late else f"its process has ended with {status}"
            return {"failure": "limit", "cause": cause}
        except BaseException:
            self._end()
            raise
        return answer


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():
        with contextlib.suppress(OSError), process:  # This closes the pipes, and waits.
            process.kill()
