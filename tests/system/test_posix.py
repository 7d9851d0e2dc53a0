"""What is particular to Linux and macOS."""

import errno
import os

import pytest

from tests.systems import IS_WINDOWS

if IS_WINDOWS:
    pytest.skip("Windows has neither cgroups nor fcntl", allow_module_level=True)

from exprc.system.posix import Linux, MacOS


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            1,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu:/\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            8,
        ),
        ({}, 8),
    ],
)
def test_threads_respect_affinity_and_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert Linux(tmp_path).usable_cpus() == cpus


@pytest.mark.parametrize(
    ("refusal", "calls"), [(None, [51]), (errno.ENOTSUP, [51, "fsync"]), (errno.EIO, [51, "raised"])]
)
def test_macos_flushes_the_drives_own_cache_where_the_file_system_can(tmp_path, monkeypatch, refusal, calls):
    made = []

    def fcntl(descriptor, command):
        made.append(command)
        if refusal:
            raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr("fcntl.fcntl", fcntl)
    monkeypatch.setattr("os.fsync", lambda descriptor: made.append("fsync"))
    with open(tmp_path / "file", "wb") as file:
        file.write(b"data")
        try:
            MacOS().flush_contents(file)
        except OSError:
            made.append("raised")
        assert (made, (tmp_path / "file").read_bytes()) == (calls, b"data")
