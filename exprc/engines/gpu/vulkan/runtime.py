"""This runtime queues recordings, with a barrier before any that conflicts with earlier work, and submits them.

It waits only when it must. Work is grouped in *epochs*, each of which ends with a fence. Whatever an epoch's work uses
is held until that fence has been waited for.

Python may raise KeyboardInterrupt after any call, and the engine must still work afterwards. That dictates the order of
the statements in several methods, which say so.
"""

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from exprc.engines.gpu.hazards import Footprint, empty_footprint
from exprc.engines.gpu.memory.pool import ALIGNMENT, Block, Pool
from exprc.engines.gpu.runtime import BoundDispatch, Bytes, FaultReport, Recorder, Runtime
from exprc.engines.gpu.vulkan.api import NULL, array, check, create, ffi, lib, struct, vk
from exprc.engines.gpu.vulkan.device import VulkanDevice
from exprc.engines.gpu.vulkan.recorder import DispatchRecorder
from exprc.engines.gpu.vulkan.recording import CommandPool, CommandRecording
from exprc.engines.gpu.vulkan.slabs import VulkanSlab
from exprc.errors import DeviceError

MAX_QUEUED = 1 << 15  # One submission has at most this many command buffers.
EPOCH_RECORDINGS = 64  # A submission ends the epoch once that has this many recordings.
EPOCH_BYTES = 1 << 25  # An epoch uses at most this much staging memory, so no single copy moves more.
EPOCHS_IN_FLIGHT = 3  # With more, the host waits, so that memory is bounded however far it runs ahead.
MAX_STAGING_BYTES = 1 << 28  # Past this, the host waits and frees the idle staging memory.
FAULT_BYTES = 4
WAIT_NANOSECONDS = 10**8  # A wait returns to Python this often, so that Ctrl-C is noticed.


class _FaultCopy(NamedTuple):
    """This copies the fault word to a block where the host can read it later. It is recorded once, and reused.

    The copy is needed because every run binds the same word for its fault, so that a loop can replay its recordings.
    """

    recording: CommandRecording
    target: Block


@dataclass
class _Epoch:
    """An epoch holds what its work uses, and the reports that are to be filled in when it has finished."""

    number: int
    recordings: list[CommandRecording] = field(default_factory=list)
    staging: list[Block] = field(default_factory=list)
    staged_bytes: int = 0
    reports: list[tuple[FaultReport, _FaultCopy]] = field(default_factory=list)
    fence: Any = NULL


class VulkanRuntime(Runtime):
    """Work is first *queued* in an array of command buffers here, and then *submitted* to the device's queue."""

    name = "vulkan"
    divides_slabs = True

    def __init__(self, device: VulkanDevice) -> None:
        self._device = device
        self.adapter = device.adapter
        self.profile = device.adapter.profile
        self._slabs: set[VulkanSlab] = set()
        self._staging = Pool(lambda size: VulkanSlab(device, size, self._slabs, mapped=True))
        self._commands = CommandPool(device)

        self.fault = self._staging.acquire(ALIGNMENT)
        self._clearing = self._commands.begin()
        lib.vkCmdFillBuffer(self._clearing.commands, self.fault.slab.buffer, self.fault.offset, FAULT_BYTES, 0)
        self._clearing.entry = Footprint({self.fault}, {self.fault})
        self._clearing.end()
        self._idle_fault_copies: list[_FaultCopy] = []

        self._barrier = self._commands.begin()  # This is queued between two recordings that conflict.
        self._barrier.barrier()
        self._barrier.end()
        self._since_barrier = empty_footprint()

        self._queued = array("VkCommandBuffer", MAX_QUEUED)
        self._queued_count = 0
        self._submission = struct("SubmitInfo", pCommandBuffers=self._queued)
        self._current = _Epoch(1)
        self._in_flight: deque[_Epoch] = deque()
        self._idle_fences: list[Any] = []

    def new_slab(self, size: int) -> VulkanSlab:
        return VulkanSlab(self._device, size, self._slabs, mapped=False)

    # Copies. They go through staging memory even where the host can see the device's, which keeps them in order.

    def write(self, block: Block, offset: int, data: Bytes) -> None:
        for start in range(0, data.size, EPOCH_BYTES):
            piece = data[start : start + EPOCH_BYTES]
            staged = self._stage(piece.size)
            _mapped(staged, piece.size)[:] = piece
            recording = self._copy(staged, 0, block, offset + start, piece.size)
            recording.entry = Footprint({block}, {block})
            recording.end()
            self.run(recording)

    def read(self, block: Block, offset: int, out: Bytes) -> None:
        for start in range(0, out.size, EPOCH_BYTES):
            piece = out[start : start + EPOCH_BYTES]
            staged = self._stage(piece.size)
            self.run(self._copy_to_host(block, offset + start, staged, piece.size))
            self.wait()
            piece[:] = _mapped(staged, piece.size)

    def _stage(self, size: int) -> Block:
        """Return a block of staging memory, which is not handed out again before this epoch has finished.

        It leaves room in the queue for a barrier and a copy, so that the copy lands in this same epoch.
        """
        if self._staging.reserved_bytes > MAX_STAGING_BYTES:
            self.wait()
            self._staging.trim()
        elif self._current.staged_bytes + size > EPOCH_BYTES or self._queued_count + 2 > MAX_QUEUED:
            self._end_epoch()
        block = self._staging.acquire(size)
        self._current.staging.append(block)
        self._current.staged_bytes += size
        return block

    def _copy(self, source: Block, start: int, target: Block, offset: int, size: int) -> CommandRecording:
        """Begin a recording with a copy. The caller sets its footprint and ends it."""
        recording = self._commands.begin()
        region = ffi.new("VkBufferCopy *", (source.offset + start, target.offset + offset, size))
        lib.vkCmdCopyBuffer(recording.commands, source.slab.buffer, target.slab.buffer, 1, region)
        return recording

    def _copy_to_host(self, source: Block, start: int, staged: Block, size: int) -> CommandRecording:
        recording = self._copy(source, start, staged, 0, size)
        recording.entry = Footprint({source}, set())
        recording.show_to_host()
        recording.end()
        return recording

    # Faults

    def clear_fault(self) -> None:
        self.run(self._clearing)

    def report_fault(self) -> FaultReport:
        if not self._idle_fault_copies:
            target = self._staging.acquire(FAULT_BYTES)
            self._idle_fault_copies.append(_FaultCopy(self._copy_to_host(self.fault, 0, target, FAULT_BYTES), target))
        report = FaultReport()
        copy = self._idle_fault_copies.pop()
        self.run(copy.recording)
        self._current.reports.append((report, copy))
        return report

    # Dispatches

    def prepare(self, dispatches: Sequence[BoundDispatch]) -> Recorder:
        return DispatchRecorder(self._device, self._commands, dispatches).record

    def run(self, recording: CommandRecording) -> None:
        """Queue a recording, after a barrier if it needs one.

        With the statements in this order, Ctrl-C at any line leaves at worst a barrier too many.
        """
        if self._queued_count + 2 > MAX_QUEUED:
            self._end_epoch()
        self._current.recordings.append(recording)
        self.epoch = self._current.number
        if self._since_barrier.conflicts_with(recording.entry):
            self._queued[self._queued_count] = self._barrier.commands
            self._queued_count += 1
            self._since_barrier = empty_footprint()
        # A recording with a barrier of its own leaves only what comes after that for later work to conflict with.
        footprint = self._since_barrier if recording.exit is None else empty_footprint()
        footprint.add(recording.exit or recording.entry)
        self._queued[self._queued_count] = recording.commands
        self._queued_count, self._since_barrier = self._queued_count + 1, footprint

    def time(self, dispatch: BoundDispatch, blocks: Sequence[Block]) -> float:
        device = self._device
        if not device.timestamp_bits:
            raise DeviceError("no-timestamps", f"{self.adapter.name} has no timestamps, which timing a kernel needs.")
        queries = create("QueryPool", device.handle, queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
        self.wait()
        self.run(DispatchRecorder(device, self._commands, [dispatch]).record(blocks, queries))
        self.wait()
        ticks = array("uint64_t", 2)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        self._check(lib.vkGetQueryPoolResults(device.handle, queries, 0, 2, 16, ticks, 8, flags))
        lib.vkDestroyQueryPool(device.handle, queries, NULL)
        return float((ticks[1] - ticks[0]) % 2**device.timestamp_bits * device.seconds_per_tick)

    # Submitting and waiting

    def submit(self) -> None:
        if len(self._current.recordings) >= EPOCH_RECORDINGS:
            self._end_epoch()
        elif self._queued_count:
            self._submit(NULL)

    def _submit(self, fence: Any) -> None:
        """Hand the queued command buffers to the device. With none, this only has the fence signalled."""
        device = self._device
        count = 1 if self._queued_count else 0
        self._submission.commandBufferCount = self._queued_count
        with device.queue_lock:
            result = 0
            try:
                result = lib.vkQueueSubmit(device.queue, count, self._submission, fence)
            finally:  # Python raises KeyboardInterrupt right after a call, and the work must not run twice.
                if not result:
                    self._queued_count = 0
        self.submissions += count
        if result:
            self._check(result)

    def _end_epoch(self) -> None:
        """Submit the queued work with a fence, which also covers all that was submitted before it."""
        fence = self._idle_fences.pop() if self._idle_fences else create("Fence", self._device.handle)
        ended = self._current
        following = _Epoch(ended.number + 1)
        self._submit(fence)
        # These three statements make no call, as `append` would, and so Ctrl-C cannot come between them.
        ended.fence = fence
        self._current = following
        self._in_flight += (ended,)
        self._retire(EPOCHS_IN_FLIGHT)

    def _retire(self, keep: int) -> None:
        """Wait for the oldest epochs until only this many are in flight, and take back what they used."""
        device = self._device.handle
        while len(self._in_flight) > keep:
            fences = array("VkFence", [self._in_flight[0].fence])
            while (result := lib.vkWaitForFences(device, 1, fences, True, WAIT_NANOSECONDS)) == vk.VK_TIMEOUT:
                pass
            self._check(result)
            # The reports are filled in while the epoch is still in flight, so that Ctrl-C loses none.
            for report, copy in self._in_flight[0].reports:
                report.fault = int(_mapped(copy.target, FAULT_BYTES).view(np.uint32)[0])
            finished = self._in_flight.popleft()
            self._idle_fault_copies += [copy for _, copy in finished.reports]
            self.finished_epoch = finished.number
            self._staging.release(finished.staging)
            check(lib.vkResetFences(device, 1, fences))
            self._idle_fences.append(finished.fence)

    def _check(self, result: int) -> None:
        """Raise a failed call's error. A lost device is marked, so that the next engine opens a new one."""
        self._device.is_lost |= result == vk.VK_ERROR_DEVICE_LOST
        check(result)

    def wait(self) -> None:
        if self._current.recordings:
            self._end_epoch()
        self._retire(0)

    def trim(self) -> None:
        copies, self._idle_fault_copies = self._idle_fault_copies, []
        self._staging.release([copy.target for copy in copies])
        del copies  # This lets the command pool free their recordings.
        self._staging.trim()
        self._commands.trim()

    def close(self) -> None:
        self._queued_count = 0  # Nobody is left to see what an open batch would do.
        with contextlib.suppress(DeviceError):
            self.wait()
        self._commands.close()
        for fence in (*self._idle_fences, *(epoch.fence for epoch in self._in_flight)):
            lib.vkDestroyFence(self._device.handle, fence, NULL)
        for slab in list(self._slabs):
            slab.free()


def _mapped(block: Block, size: int) -> Bytes:
    """Return the host's view of the first bytes of a staging block."""
    data: Bytes = block.slab.data[block.offset : block.offset + size]
    return data
