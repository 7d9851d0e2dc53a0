"""What the processes of one run of the tests share. It lies in a temporary folder, so no other run is served by it."""

import functools
import hashlib
import os
import tempfile
from pathlib import Path

from exprc.store import cpu_jobs
from exprc.store.disk_cache import DiskCache
from exprc.store.entries import Artifact
from tests import quick_llvm

FOLDER = "EXPRC_TESTS_FOLDER"  # The workers inherit this variable.
MEGABYTES = 256


def begin_run(config):
    """Make the run's folder, unless this is a worker, and let LLVM compile each text once in the run."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="exprc-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ[FOLDER] = folder.name
    objects = DiskCache(Path(os.environ[FOLDER], "objects"), MEGABYTES << 20)
    cpu_jobs.compile_object = functools.partial(_compile_once, cpu_jobs.compile_object, objects)


def _compile_once(compile_object, objects, source, target):
    """This lies below the kernel store and the code generators, which run and count compiles as they do for a user.

    Shaders are not shared here, since each must pass spirv-val. lavapipe's own cache saves the costly part of those.
    """
    is_quick = quick_llvm.applies_to(source)
    name = hashlib.sha256(f"{target.name} {is_quick} {source}".encode()).hexdigest()
    if found := objects.read(name):
        return found.code
    code = (quick_llvm.compile_object if is_quick else compile_object)(source, target)
    objects.write(name, Artifact(code, None))
    return code


def new_folder():
    """An empty folder that lasts as long as the run."""
    return Path(tempfile.mkdtemp(dir=os.environ[FOLDER]))


def programs_cache():
    """The variables that give programs one disk cache. Only those that take the default shader compiler may use it."""
    return {"EXPRC_CACHE_DIR": str(Path(os.environ[FOLDER], "programs")), "EXPRC_CACHE_MB": str(MEGABYTES)}
