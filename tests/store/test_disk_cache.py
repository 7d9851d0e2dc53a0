import errno
import os
import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest

from exprc import CpuEngine, RegistryMissError, dsl
from exprc.store import entries
from exprc.store.disk_cache import DiskCache
from tests.helpers import refused, run_python, whole
from tests.store.test_registries import flip_a_bit, scale
from tests.systems import IS_WINDOWS, is_private, let_everyone_write

FILL = """
    import numpy as np, exprc
    engine, x = exprc.CpuEngine(), np.arange(100, dtype=np.float32)
    for name in ("negative", "square", "sqrt", "floor", "sign", "isnan"):
        assert np.array_equal(exprc.jit(lambda x: getattr(np, name)(x), engine=engine)(x), getattr(np, name)(x))
    print(engine.stats().compiles, engine.stats().disk_hits)
"""


@pytest.fixture
def cache(new_process, tmp_path, monkeypatch):
    monkeypatch.setenv("EXPRC_CACHE_DIR", str(tmp_path / "deep/cache"))
    monkeypatch.delenv("EXPRC_CACHE_MB")
    return tmp_path / "deep/cache"


def counts(engine):
    stats = scale(engine)
    return stats.compiles, stats.disk_hits


def test_a_later_process_compiles_nothing_and_strict_mode_ignores_it(cache, new_process, new_engine):
    assert counts(new_engine()) == (1, 0)
    assert is_private(cache)
    assert IS_WINDOWS or {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o600}  # There, they inherit.
    new_process()
    assert counts(new_engine()) == (0, 1)
    with refused(RegistryMissError, "registry-miss"):
        scale(new_engine(strict=True))


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:100])])
def test_a_damaged_entry_is_compiled_again_and_replaced(cache, new_process, new_engine, damage):
    counts(new_engine())
    for path in cache.iterdir():
        damage(path)
    for expected in ((1, 0), (0, 1)):
        new_process()
        assert counts(new_engine()) == expected


def test_no_flipped_bit_gets_past_the_checksum(tmp_path):
    name = "0123456789abcdef-0123456789abcdef.kernel"
    contents = entries.encode(name, entries.Artifact(b"code" * 9, ["x"]))
    for bit in range(8 * len(contents)):
        (tmp_path / name).write_bytes((int.from_bytes(contents) ^ 1 << bit).to_bytes(len(contents)))
        assert entries.read(tmp_path, name) is None
    (tmp_path / name).write_bytes(contents)
    assert entries.read(tmp_path, name) == (b"code" * 9, ["x"])


def test_reading_an_entry_takes_little_more_memory_than_it_has(tmp_path):
    name = "0123456789abcdef-0123456789abcdef.kernel"
    (tmp_path / name).write_bytes(entries.encode(name, entries.Artifact(b"code", None)))
    tracemalloc.start()
    try:
        assert entries.read(tmp_path, name) and tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_eight_processes_fill_one_cache(cache):
    command = [sys.executable, "-c", textwrap.dedent(FILL)]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert len(list(cache.iterdir())) == 7  # with the runtime
    assert run_python(FILL, PYTHONHASHSEED="7").stdout == "0 6\n"


def test_a_kill_during_a_write_leaves_nothing_that_is_read(cache):
    killed = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)\n" + textwrap.dedent(FILL)
    assert subprocess.run([sys.executable, "-c", killed]).returncode == (9 if IS_WINDOWS else -9)
    (unfinished,) = cache.iterdir()
    os.utime(unfinished, (0, 0))
    assert run_python(FILL).stdout == "6 0\n"
    assert not unfinished.exists()


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_cache_costs_speed_only(cache, new_process, monkeypatch, number):
    """The errors are made here, because root may write anywhere."""
    counts(CpuEngine())
    before = sorted(cache.iterdir())

    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    for name in ("open", "utime") if number == errno.EROFS else ("replace",):
        monkeypatch.setattr(os, name, fail)
    new_process()
    engine = CpuEngine()
    assert counts(engine) == (0, 1)
    assert np.array_equal(dsl.compute(engine, -dsl.leaf(whole(9))), -whole(9))
    assert sorted(cache.iterdir()) == before


def test_a_folder_that_cannot_be_made_or_that_others_can_write_is_not_used(cache, new_process, monkeypatch):
    counts(CpuEngine())
    let_everyone_write(cache)
    new_process()
    assert counts(CpuEngine()) == (1, 0)
    monkeypatch.setenv("EXPRC_CACHE_DIR", str(next(cache.iterdir()) / "inside a file"))
    new_process()
    assert counts(CpuEngine()) == (1, 0)


def test_the_least_recently_used_go_past_the_bound(tmp_path):
    cache, names = DiskCache(tmp_path / "cache", 10_000), [f"{n:016x}-{n:016x}.kernel" for n in range(40)]
    for number, name in enumerate(names):
        cache.write(name, entries.Artifact(np.random.default_rng(number).bytes(900), None))
        os.utime(cache.folder / name, (number, number))
        assert cache.read(names[0]) is not None
        assert sum(path.stat().st_size for path in cache.folder.iterdir()) <= 10_000
    assert cache.read(names[-1]) and not cache.read(names[1])


def test_the_commands_show_and_clear_only_our_files(cache):
    def command(*arguments):
        return subprocess.check_output(
            [sys.executable, "-m", "exprc", *arguments], encoding="utf-8", env=os.environ | {"COLUMNS": "300"}
        )

    assert command("cache", "info") == f"{cache}: 0 files, 0.0 of 256 MB\n"
    counts(CpuEngine())
    (cache / "notes.txt").write_text("mine")
    assert f"{cache}: 2 files" in command("cache", "info") and f"{cache}: 2 files" in command("devices")
    assert command("cache", "clear") == f"Removed 2 files from {cache}\n"
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]


def test_a_registry_is_never_taken_for_the_cache(cache):
    counts(CpuEngine())
    (cache / "manifest.json").write_text("{}")
    before = sorted(cache.iterdir())
    assert subprocess.run([sys.executable, "-m", "exprc", "cache", "clear"], capture_output=True).returncode == 1
    assert run_python(FILL).stdout == "6 0\n" and sorted(cache.iterdir()) == before
