import pytest

from bench import gpu, gpu_host, layer_bench


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(gpu_host, "CALLS", 3)


def test_each_plan_of_the_host_table_is_one_submission(vulkan):
    costs = gpu_host.measure_host_costs(vulkan, rounds=1)
    assert [(cost.dispatches, cost.submissions) for cost in costs] == [(1, 1), (2, 1), (24, 1)]


def test_a_software_device_gets_no_speeds(vulkan, capsys):
    if vulkan._gpu.runtime.adapter.kind != "software":
        pytest.skip("the default device is a real GPU")
    gpu.main(["--rounds", "1"])
    assert "No speeds" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", ["softmax --rows 5 --cols 34", "adamw --size 67"])
def test_layer_bench_checks_and_times_the_gpu(vulkan, capsys, arguments):
    assert layer_bench.main(["--gpu", "--warmup", "0", "--iter", "1", "--op", *arguments.split()]) == 0
    assert "on GpuEngine" in capsys.readouterr().out
