"""What the processes of one run of the tests share. It lies in a temporary folder, so no other run is served by it.

Compiled code is shared below the kernel store and the code generators, which run and count compiles as for a user.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

from exprc.codegen_spirv.compilers import glslang
from exprc.store import cpu_jobs
from tests import quick_llvm

FOLDER = "EXPRC_TESTS_FOLDER"  # The workers inherit this variable.
MEGABYTES = 256


def begin_run(config):
    """Make the run's folder, unless this is a worker, and let LLVM and glslang compile each text once in the run."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="exprc-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ[FOLDER] = folder.name
        Path(folder.name, "results").mkdir()
    cpu_jobs.compile_object = functools.partial(_compile_object_once, cpu_jobs.compile_object)
    glslang.compile_shader = functools.partial(once, glslang.compile_shader)


def once(function, *arguments, **keywords):
    """The bytes that a pure function gives, from the first process of the run that made this call and did not fail."""
    call = repr((function.__module__, function.__qualname__, arguments, keywords))
    path = Path(os.environ[FOLDER], "results", hashlib.sha256(call.encode()).hexdigest())
    if path.exists():
        return path.read_bytes()
    result = function(*arguments, **keywords)
    # A test may be making writes fail, and on Windows the rename fails if another process has come first.
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(result)
        os.rename(file.name, path)
    return result


def _compile_object_once(compile_object, source, target):
    return once(quick_llvm.compile_object if quick_llvm.applies_to(source) else compile_object, source, target)


def new_folder():
    """An empty folder that lasts as long as the run."""
    return Path(tempfile.mkdtemp(dir=os.environ[FOLDER]))


def programs_cache():
    """The variables that give programs one disk cache. Only those that take the default shader compiler may use it."""
    return {"EXPRC_CACHE_DIR": str(Path(os.environ[FOLDER], "programs")), "EXPRC_CACHE_MB": str(MEGABYTES)}
