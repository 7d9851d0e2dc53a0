"""Writes a registry, or checks one against its sources."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exprc.codegen_cpu.targets import TARGETS, Target, is_native
from exprc.codegen_spirv.compilers.selection import choose_compiler
from exprc.errors import DeviceError, DTypeError, RegistryError
from exprc.ir.graph.dtypes import FLOAT32, DType, as_dtype
from exprc.ir.kernel.printing import formula
from exprc.precompile.jobs import Wanted, wanted_code
from exprc.precompile.sources import BUILT_IN, find_launches
from exprc.store import entries, manifest
from exprc.store.kernel_store import Job
from exprc.store.manifest import Manifest, read_manifest
from exprc.system import SYSTEM

DEFAULT_DTYPES = ("float32", "float16")
MAX_WORKERS = 61  # Python's limit on Windows
JOBS_AT_ONCE = 8  # A worker process takes this many jobs at a time.


@dataclass(frozen=True)
class Recipe:
    """A recipe says what a registry is built from: the arguments of `scan-exprs`. An empty field means the default."""

    sources: Sequence[str] = ()
    targets: Sequence[str] = ()
    dtypes: Sequence[str] = ()

    @property
    def arguments(self) -> list[str]:
        """The command line for the manifest, which may be published, and so holds no absolute path."""
        words = [_without_root(source) for source in self.sources]
        for target in self.targets:
            words += ["--target", target]
        for dtype in self.dtypes:
            words += ["--dtype", dtype]
        return words

    def wanted(self) -> dict[str, Wanted]:
        """Run the sources, and return the code that the registry must hold for each kernel, by the kernel's key."""
        targets = [*map(_target, self.targets)] or [*filter(is_native, TARGETS.values())]
        dtypes = [_dtype(name) for name in self.dtypes or DEFAULT_DTYPES]
        compiler = choose_compiler(None).name
        traced_dtypes = list(dict.fromkeys(dtype.name for dtype in (FLOAT32, *dtypes)))
        found = find_launches(self.sources or [BUILT_IN], traced_dtypes)
        return wanted_code(found.launches, found.sparse, targets, dtypes, compiler)


def _without_root(source: str) -> str:
    path = Path(source)
    if not path.is_absolute():
        return source
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def _target(name: str) -> Target:
    if name not in TARGETS:
        raise DeviceError("unknown-target", f"no CPU target is called {name!r}. Use one of {', '.join(TARGETS)}.")
    return TARGETS[name]


def _dtype(name: str) -> DType:
    if (dtype := as_dtype(name)).arithmetic is not FLOAT32:
        raise DTypeError(
            "unsupported-dtype",
            f"--dtype takes float32, float16, bfloat16 or float8_e4m3fn. For {dtype}, declare it in an anchor's Spec.",
        )
    return dtype


def _jobs_by_name(wanted: Mapping[str, Wanted]) -> dict[str, Job[Any]]:
    return {job.name: job for code in wanted.values() for job in code.jobs}


def build(recipe: Recipe, folder: Path, progress: Callable[[int, int], None] = lambda done, total: None) -> Manifest:
    """Write a registry into the folder, keeping the files that are already there and whole.

    The manifest is replaced last, so the old registry works until then, also if the build is interrupted.
    """
    _check_is_ours(folder)
    wanted = recipe.wanted()
    jobs = _jobs_by_name(wanted)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        present = {name: entries.read_whole(folder, name) for name in jobs}
        checksums = {name: entries.checksum_of(contents) for name, contents in present.items() if contents}
        missing = sorted(jobs.keys() - checksums.keys())
        built = _build_all([jobs[name] for name in missing])
        for done, (name, contents) in enumerate(zip(missing, built, strict=True), 1):
            if contents:
                entries.write_atomically(folder / name, contents, 0o644)
                checksums[name] = entries.checksum_of(contents)
            progress(done, len(missing))
        written = _manifest(recipe, wanted, checksums)
        entries.write_atomically(folder / manifest.FILE, written.encode(), 0o644)
        for path in folder.iterdir():
            if path.name not in checksums and _is_from_a_build(path.name):
                path.unlink()
    except OSError as error:
        raise RegistryError("cannot-write", f"cannot write the registry {folder}: {error.strerror}.") from None
    return written


def _is_from_a_build(name: str) -> bool:
    is_unfinished_manifest = name.startswith(manifest.FILE) and name.endswith(entries.UNFINISHED)
    return is_unfinished_manifest or bool(entries.NAME.match(name))


def _check_is_ours(folder: Path) -> None:
    """Refuse a folder in which we would overwrite another program's manifest.json."""
    if folder.exists() and not folder.is_dir():
        raise RegistryError("cannot-write", f"{folder} is not a folder.")
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    if manifest.FILE in names and not any(map(_is_from_a_build, names)):
        try:
            read_manifest(folder)
        except RegistryError:
            raise RegistryError(
                "cannot-write", f"{folder} has a {manifest.FILE} that is not a registry's. Choose another folder."
            ) from None


def _build_all(jobs: Sequence[Job[Any]]) -> Iterator[bytes | None]:
    """Yield each job's file in order. Worker processes share the work if there is enough to pay for their start."""
    workers = min(SYSTEM.usable_cpus(), MAX_WORKERS, len(jobs) // (4 * JOBS_AT_ONCE))
    if workers <= 1:
        yield from map(_build_one, jobs)
        return
    # Ctrl-C is for the parent alone to handle.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_IGN)
    )
    try:
        yield from pool.map(_build_one, jobs, chunksize=JOBS_AT_ONCE)
    finally:
        pool.shutdown(cancel_futures=True)


def _build_one(job: Job[Any]) -> bytes | None:
    """Return a job's file, or None for a shader that needs float64 on the baseline profile, which lacks it."""
    try:
        return entries.encode(job.name, job.build())
    except DeviceError as error:
        if error.code != "needs-float64":
            raise
    return None


def _manifest(recipe: Recipe, wanted: Mapping[str, Wanted], checksums: Mapping[str, str]) -> Manifest:
    kernels = {}
    for key, code in sorted(wanted.items()):
        targets = {job.name: job.target_name for job in code.jobs if job.name in checksums}
        kernels[key] = {
            "computes": formula(code.kernel) if code.kernel else "the thread pool, the memory pool and the launcher",
            "arrays": " ".join(map(str, code.kernel.buffers if code.kernel else ())),
            "found_in": sorted(code.places),
            "files": {name: {"target": targets[name], "sha256": checksums[name]} for name in sorted(targets)},
        }
    return Manifest(entries.generator_fingerprint(), recipe.arguments, kernels)


def check(recipe: Recipe, folder: Path) -> Manifest:
    """Raise if building the registry again would change anything. This compiles only what the registry lacks."""
    found = read_manifest(folder)
    command = Manifest("", recipe.arguments, {}).rebuild_command(folder)

    def stale(reason: str) -> RegistryError:
        return RegistryError("stale-registry", f"{folder} is stale: {reason}. Run: {command}")

    if found.is_stale:
        raise stale("another version of exprc built it")
    if damaged := found.damaged_files(folder):
        raise stale(f"{len(damaged)} of its files are missing or damaged, such as {damaged[0]}")
    wanted, listed = recipe.wanted(), found.checksums
    for key, code in wanted.items():
        if any(job.name not in listed and _build_one(job) for job in code.jobs):
            raise stale(f"it lacks code for key={key} of {', '.join(sorted(code.places))}")
    if unused := sorted(listed.keys() - _jobs_by_name(wanted).keys()):
        raise stale(f"it has {len(unused)} files that nothing needs, such as {unused[0]}")
    return found
