"""Writes a registry, or checks one against its sources."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from exprc.codegen_spirv.compilers.selection import choose_compiler
from exprc.errors import RegistryError
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.printing import formula
from exprc.ir.serial.kernel import SerialKernel
from exprc.precompile.compiling import Compilations, build_file
from exprc.precompile.jobs import Wanted, WantedCode
from exprc.precompile.progress import Progress
from exprc.precompile.recipe import Recipe
from exprc.precompile.sources import find_launches
from exprc.store import entries, manifest, registries
from exprc.store.kernel_store import Job
from exprc.store.manifest import Manifest, read_manifest
from exprc.store.shader_jobs import ShaderJob

_SILENT = Progress()


def build(recipe: Recipe, folder: Path, progress: Progress = _SILENT) -> Manifest:
    """Write a registry into the folder. A file that it or exprc's own registry has whole is not compiled again.

    Nothing is written until every source has run. The manifest is replaced last, so the old registry works until then,
    also if the build is interrupted.
    """
    _check_is_ours(folder)
    folder = folder.absolute()  # A source may change the working directory.
    wanted, can_compile = WantedCode(recipe.devices(), recipe.storage_types()), _what_can_be_compiled()
    checksums: dict[str, str] = {}
    to_copy: dict[str, bytes] = {}
    with Compilations() as compilations:
        for place, jobs in _scan(recipe, wanted):
            for job in jobs:
                if contents := entries.read_whole(folder, job.name):
                    checksums[job.name] = entries.checksum_of(contents)
                elif contents := entries.read_whole(registries.BUILT_IN, job.name):
                    to_copy[job.name] = contents
                elif can_compile(job):
                    compilations.add(job)
            progress.scanned(place, compilations.count)
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        for name, contents in to_copy.items():
            checksums[name] = _write_entry(folder, name, contents)
        for done, (name, contents) in enumerate(compilations.files(), 1):
            if contents:
                checksums[name] = _write_entry(folder, name, contents)
            progress.compiled(done, compilations.count)
    written = _manifest(recipe, wanted.kernels, checksums)
    _finish(folder, written)
    _warn_of_shaders_left_out(wanted, written, progress)
    return written


def _what_can_be_compiled() -> Callable[[Job[Any]], bool]:
    """Return a test of a job. Without a shader compiler a registry is still built, with the CPU's code alone."""
    has_shader_compiler = choose_compiler(None).is_available()
    return lambda job: has_shader_compiler or not isinstance(job, ShaderJob)


def _warn_of_shaders_left_out(wanted: WantedCode, written: Manifest, progress: Progress) -> None:
    listed, can_compile = written.checksums, _what_can_be_compiled()
    jobs = {name: job for code in wanted.kernels.values() for name, job in code.jobs.items()}
    if count := sum(name not in listed and not can_compile(job) for name, job in jobs.items()):
        progress.warn(f"{count} shaders are left out, for lack of a compiler: {choose_compiler(None).how_to_get}.")


def _scan(recipe: Recipe, wanted: WantedCode) -> Iterator[tuple[str, list[Job[Any]]]]:
    """Run the sources and add their code to `wanted`. Yield each place in them, with its new jobs."""
    dtypes = [dtype.name for dtype in recipe.storage_types()]
    for place, sizes, launches, serial_kernels in find_launches(recipe.sources or [registries.FULL_CATALOGUE], dtypes):
        jobs = [job for launch in launches for job in wanted.add(launch, place, sizes)]
        yield place, jobs + [job for kernel in serial_kernels for job in wanted.add_serial(kernel, place)]
    yield "the runtime", list(wanted.add_essentials())  # This comes last, so that a bad source is refused at once.


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RegistryError("cannot-write", f"cannot write the registry {folder}: {error.strerror}.") from None


def _write_entry(folder: Path, name: str, contents: bytes) -> str:
    """Write a kernel's file, and return its checksum."""
    with _writing(folder):
        entries.write_atomically(folder / name, contents, 0o644)
    return entries.checksum_of(contents)


def _finish(folder: Path, written: Manifest) -> None:
    """Replace the manifest, and then remove what earlier builds have left that it does not list."""
    listed = written.checksums
    with _writing(folder):
        entries.write_atomically(folder / manifest.FILE, written.encode(), 0o644)
        for path in folder.iterdir():
            if path.name not in listed and _is_from_a_build(path.name):
                path.unlink()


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


def _computes(kernel: Kernel | SerialKernel | None) -> str:
    if kernel is None:
        return "the thread pool, the memory pool and the launcher"
    return formula(kernel) if isinstance(kernel, Kernel) else "a loop nest"


def _manifest(recipe: Recipe, wanted: Mapping[str, Wanted], checksums: Mapping[str, str]) -> Manifest:
    kernels = {}
    for key, code in sorted(wanted.items()):
        names = sorted(code.jobs.keys() & checksums.keys())
        kernels[key] = {
            "computes": _computes(code.kernel),
            "arrays": " ".join(map(str, code.kernel.buffers if isinstance(code.kernel, Kernel) else ())),
            "found_in": sorted(code.places),
            "files": {name: {"target": code.jobs[name].target_name, "sha256": checksums[name]} for name in names},
        }
    return Manifest(entries.generator_fingerprint(), recipe.arguments, kernels)


def check(recipe: Recipe, folder: Path, progress: Progress = _SILENT) -> Manifest:
    """Raise if building the registry again would change anything. This compiles only what the registry lacks."""
    found = read_manifest(folder)
    command = Manifest("", recipe.arguments, {}).rebuild_command(folder)

    def stale(reason: str) -> RegistryError:
        return RegistryError("stale-registry", f"{folder} is stale: {reason}. Run: {command}")

    if found.is_stale:
        raise stale("another version of exprc built it")
    if damaged := found.damaged_files(folder):
        raise stale(f"{len(damaged)} of its files are missing or damaged, such as {damaged[0]}")
    wanted, listed = WantedCode(recipe.devices(), recipe.storage_types()), found.checksums
    can_compile = _what_can_be_compiled()
    for place, _ in _scan(recipe, wanted):
        progress.scanned(place, 0)
    for key, code in wanted.kernels.items():
        lacking = [job for name, job in code.jobs.items() if name not in listed]
        if any(build_file(job) for job in lacking if can_compile(job)):
            raise stale(f"it lacks code for key={key} of {', '.join(sorted(code.places))}")
    needed = {name for code in wanted.kernels.values() for name in code.jobs}
    if unused := sorted(listed.keys() - needed):
        raise stale(f"it has {len(unused)} files that nothing needs, such as {unused[0]}")
    _warn_of_shaders_left_out(wanted, found, progress)
    return found
