import pytest

from exprc import CpuEngine
from exprc.codegen_cpu.targets import host_targets


@pytest.fixture(params=["cpu"])
def new_engine(request):
    """Makes engines of one backend. A test that takes this, or `engine`, runs on every backend."""
    return {"cpu": CpuEngine}[request.param]


@pytest.fixture
def engine(new_engine):
    return new_engine()


@pytest.fixture(scope="session", params=[target.name for target in host_targets()])
def target_engine(request):
    """A CPU engine for each instruction set that this machine runs."""
    return CpuEngine(target=request.param)
