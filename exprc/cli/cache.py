"""The command `exprc cache` shows and clears the disk cache of compiled kernels."""

import typer

from exprc.config import read_settings
from exprc.errors import ExprcError
from exprc.store.disk_cache import DiskCache, disk_cache

app = typer.Typer(help="The disk cache of compiled kernels.", no_args_is_help=True)


def _cache() -> DiskCache:
    settings = read_settings()
    return disk_cache(settings.cache_folder, settings.cache_bytes)


def describe_cache() -> str:
    cache = _cache()
    if reason := cache.why_unusable():
        return f"{cache.folder}: not used, because {reason}"
    files = cache.files()
    size = sum(status.st_size for _, status in files)
    return f"{cache.folder}: {len(files)} files, {size / 2**20:.1f} of {cache.max_bytes >> 20} MB"


@app.command()
def info() -> None:
    """Show where the cache is and how full."""
    print(describe_cache(), flush=True)


@app.command()
def clear() -> None:
    """Remove the cached kernels, and nothing else."""
    cache = _cache()
    if cache.is_registry():
        raise ExprcError("cannot-write", f"{cache.folder} is a registry, not a cache. Change EXPRC_CACHE_DIR.")
    try:
        count = cache.clear()
    except OSError as error:
        raise ExprcError("cannot-write", f"cannot clear {cache.folder}: {error.strerror}.") from None
    print(f"Removed {count} files from {cache.folder}", flush=True)
