import gc
import re
import tracemalloc

import numpy as np
import pytest

import exprc
from exprc import DeviceError, InitSpec, dsl
from exprc.engines.gpu.memory import arrays
from tests.helpers import assert_equal, assert_same, floats, refused, softmax, whole
from tests.stacks import new_gpu_engine


def test_statistics_follow_tensors_and_temporaries(gpu):
    x = gpu.from_matrix(floats(100, 100))
    y = dsl.compute(gpu, softmax(dsl.leaf(x) @ x))
    stats = gpu.pool_stats()
    assert (stats.live_bytes, stats.peak_bytes) == (80_000, 120_000)
    assert re.fullmatch(
        r"persist\{ blocks=2 live_bytes=80000 .* \} transient\{ blocks=0 .* \} pending=.*MB", str(stats)
    )
    del x, y
    gpu.release_idle_pool_blocks()
    assert gpu.pool_stats().live_bytes == 0 and str(gpu.pool_stats()).count("slabs=0") == 2


def test_small_tensors_share_allocations(vulkan):
    tensors = [vulkan.from_matrix(np.full(10, number, np.int32)) for number in range(5000)]
    assert len(vulkan._gpu.memory.persistent.slabs) < 10
    assert [vulkan.get_index(tensor, 9) for tensor in tensors[::500]] == list(range(0, 5000, 500))


def test_a_tensor_dropped_in_a_batch_lasts_until_the_device_is_done(vulkan):
    x = whole(512, 512)
    with vulkan.batch():
        doubled = dsl.compute(vulkan, dsl.leaf(vulkan.from_matrix(x)) * 2)
        assert str(vulkan.pool_stats()).endswith("pending=1.0MB")
        in_its_place = vulkan.from_matrix(x + 1)
    assert str(vulkan.pool_stats()).endswith("pending=0.0MB")
    assert_equal(doubled, x * 2)
    assert_equal(in_its_place, x + 1)


def test_staging_memory_past_its_bound_is_freed(vulkan, monkeypatch):
    monkeypatch.setattr("exprc.engines.gpu.vulkan.runtime.MAX_STAGING_BYTES", 16 << 20)
    staging, large, small = vulkan._gpu.runtime._staging, whole(5 << 20), whole(5)
    first = vulkan.from_matrix(large)
    assert staging.reserved_bytes > 16 << 20
    second = vulkan.from_matrix(small)
    assert staging.reserved_bytes <= 16 << 20
    assert_equal(first, large)
    assert_equal(second, small)


def test_memory_is_flat_over_ten_thousand_dispatches(vulkan):
    step = exprc.jit(lambda x, rows, rate: x[rows] * rate + (x @ x).sum(0) * 0.0, engine=vulkan)
    x, rows = vulkan.from_matrix(whole(8, 8)), np.arange(8)
    runtime = vulkan._gpu.runtime

    def run(dispatches):
        end = vulkan.stats().launches + dispatches
        while vulkan.stats().launches < end:
            step(x, rows, float(vulkan.stats().launches))
        gc.collect()
        return vulkan.pool_stats().reserved_bytes, len(runtime._slabs), len(runtime._commands._descriptor_pools)

    before = run(2000)
    tracemalloc.start()
    try:
        run(2000)
        python_bytes = tracemalloc.get_traced_memory()[0]
        assert run(10_000) == before
        assert tracemalloc.get_traced_memory()[0] - python_bytes < 200_000
    finally:
        tracemalloc.stop()


def test_idle_memory_is_bounded_while_shapes_change(vulkan, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_IDLE_BYTES", 2**20)
    for length in np.geomspace(2**16, 2**19, 40):
        vulkan.create_tensor(int(length), init=InitSpec.uninitialized())
        assert vulkan.pool_stats().reserved_bytes < 2**22


def test_running_out_of_memory_loses_nothing(stack_name):
    engine = new_gpu_engine(stack_name, memory_bytes=2**22)
    kept = engine.from_matrix(whole(2**18))
    for too_large in (dsl.leaf(kept)[:, None] * kept, (dsl.leaf(kept),) * 5, dsl.leaf(whole(2**20 - 9)).sum()):
        with refused(MemoryError, "out-of-memory", "Drop tensors"):
            dsl.compute(engine, too_large)
    gc.collect()
    assert engine.pool_stats().live_bytes == 2**20
    assert_equal(dsl.compute(engine, dsl.concat([kept, kept])), np.tile(whole(2**18), 2))


def test_a_failed_allocation_in_the_driver_is_out_of_memory(vulkan, monkeypatch):
    from exprc.engines.gpu.vulkan import slabs

    class Driver:
        def __getattr__(self, name, real=slabs.lib):
            return (
                (lambda *_: slabs.vk.VK_ERROR_OUT_OF_DEVICE_MEMORY)
                if name == "vkAllocateMemory"
                else getattr(real, name)
            )

    with monkeypatch.context() as patch, refused(MemoryError, "out-of-memory"):
        patch.setattr(slabs, "lib", Driver())
        vulkan.create_tensor(10)
    assert_equal(vulkan.create_tensor(10), np.zeros(10, np.float32))


def test_memory_types_suit_a_discrete_gpu(vulkan, monkeypatch):
    """These are an NVIDIA card's. The software device has one type only."""
    from exprc.engines.gpu.vulkan import slabs

    local, visible, coherent, cached = 1, 2, 4, 8
    flags = [0, local, visible | coherent, visible | coherent | cached, local | visible | coherent]
    types = {"memoryTypeCount": len(flags), "memoryTypes": [(each, 0) for each in flags]}
    device = vulkan._gpu.runtime._device
    monkeypatch.setattr(device, "_memory", slabs.ffi.new("VkPhysicalDeviceMemoryProperties *", types))
    assert (device.memory_type(0b11111, *slabs._LOCAL), device.memory_type(0b11111, *slabs._MAPPED)) == (1, 3)
    assert device.memory_type(0b10111, *slabs._MAPPED) == 2


def test_copies_larger_than_the_staging_memory(vulkan, monkeypatch):
    from exprc.engines.gpu.vulkan import runtime

    monkeypatch.setattr(runtime, "EPOCH_BYTES", 1000)
    x = whole(50_001, dtype=np.int8)
    assert_equal(vulkan.from_matrix(x), x)
    assert vulkan._gpu.runtime._staging.reserved_bytes < 2**18


def test_a_tensor_is_not_host_memory(gpu):
    tensor = gpu.from_matrix(whole(3))
    with refused(ValueError, "needs-copy"):
        np.asarray(tensor, copy=False)
    with refused(BufferError, "needs-copy"):
        np.from_dlpack(tensor)
    with refused(DeviceError, "cannot-borrow"):
        gpu.borrow(whole(3))
    assert_same(np.asarray(tensor, np.float64), whole(3).astype(np.float64))


def test_a_dropped_engine_frees_its_memory_with_work_in_flight():
    engine = new_gpu_engine()
    slabs = engine._gpu.runtime._slabs
    dsl.compute(engine, dsl.ones((300, 300)) @ floats(300, 300))
    engine.begin_batch()
    dsl.compute(engine, dsl.ones(3))
    assert slabs
    del engine
    gc.collect()
    assert not slabs


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.int64])
def test_one_element_is_written_without_its_neighbours(gpu, dtype):
    expected = np.zeros((3, 5), dtype)
    tensor = gpu.create_tensor(3, 5, dtype=dtype)
    gpu.set_index(tensor, 1, 2, True)
    expected[1, 2] = 1
    assert_same(tensor, expected)
