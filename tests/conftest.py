import _thread
import functools
import gc
import os
import signal
import threading
import time
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the names of its types)
import pytest

from exprc import CpuEngine, DeviceError
from exprc.codegen_cpu.targets import TARGETS, host_targets
from exprc.codegen_spirv.dispatches import DispatchPlanner
from exprc.precompile.jobs import general_jobs
from exprc.precompile.recipe import Devices
from exprc.store import kernel_store, registries
from exprc.store.serial_jobs import SerialJob
from exprc.store.shader_jobs import LoadedShader
from exprc.support.caches import BoundedCache
from exprc.support.collector import collect_rarely
from exprc.tracing.loops.sites import Wishes
from tests import quick_llvm, sharing
from tests.stacks import STACKS, new_gpu_engine, validation_messages

DEFAULT_ENGINES = "cpu,gpu"
ENGINE_PARAMETERS = ("backend_name", "stack_name", "target_name")
SITECUSTOMIZE_FOLDER = str(Path(__file__).with_name("programs"))
OTHER_PATHS = [x for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x not in ("", SITECUSTOMIZE_FOLDER)]

os.environ["EXPRC_CACHE_MB"] = "0"  # so that no test is served by another run, or by another shader compiler
os.environ["EXPRC_JIT"] = "always"  # so that tiny arrays reach the compiler
# These three reach the workers, and the programs that tests start.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # NumPy's idle threads would spin on the other workers' cores
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each program would take a second to compile exprc's source again
os.environ["PYTHONPATH"] = os.pathsep.join([SITECUSTOMIZE_FOLDER, *OTHER_PATHS])


def pytest_configure(config):
    sharing.begin_run(config)
    collect_rarely()
    if config.getoption("card_shaders"):
        LoadedShader.for_software = property(lambda shader: shader)


def pytest_addoption(parser):
    parser.addoption(
        "--engines",
        default=DEFAULT_ENGINES,
        help=f"any of cpu,{','.join(STACKS)}. Without cpu, only the tests that take an engine run",
    )
    parser.addoption(
        "--card-shaders", action="store_true", help="give a software device the very SPIR-V that a card would get"
    )
    parser.addoption("--quick-llvm", action="store_true", help="compile some folders' kernels without optimising them")
    parser.addoption("--no-sweeps", action="store_true", help="leave out the cases of `make test-sweeps`")


def _engines(config):
    names = config.getoption("engines").split(",")
    if unknown := set(names) - {"cpu", *STACKS}:
        raise pytest.UsageError(f"--engines has {unknown.pop()!r}")
    return names


def pytest_generate_tests(metafunc):
    engines = _engines(metafunc.config)
    stacks = [name for name in engines if name != "cpu"]
    targets = [target.name for target in host_targets()] * ("cpu" in engines)
    for fixture, names in (("backend", engines), ("stack", stacks), ("target", targets + stacks)):
        if f"{fixture}_name" in metafunc.fixturenames:
            metafunc.parametrize(f"{fixture}_name", names)


def _engines_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return {parameters[name] for name in ENGINE_PARAMETERS if name in parameters}


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the marks
def pytest_collection_modifyitems(config, items):
    if "cpu" not in _engines(config):
        items[:] = filter(_engines_of, items)
    for item in items:
        for name in ("slow", "sweep"):
            if any(_engines_of(item) & {*mark.args} for mark in item.iter_markers(f"{name}_on")):
                item.add_marker(name)
    if config.getoption("no_sweeps"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]
    # The tests that run whole programs are the longest. At the end of a run, they would leave the other workers idle.
    items.sort(key=lambda item: "warm_programs" not in item.fixturenames)


def pytest_terminal_summary(terminalreporter):
    """What tests recorded. A worker's own output is lost."""
    properties = [pair for report in terminalreporter.getreports("passed") for pair in report.user_properties]
    for figure in sorted(value for name, value in properties if name == "figure"):
        terminalreporter.write_line(figure)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Kompute enables no device feature. That it refuses float64 arithmetic has a test of its own."""
    try:
        return (yield)
    except DeviceError as error:
        if error.code == "needs-float64" and "[kompute" in item.name and item.get_closest_marker("float64"):
            pytest.skip("Kompute has no float64 arithmetic")
        raise


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Later collections pass over all that earlier files have left, which is millions of objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def llvm_for_this_file(request):
    quick_llvm.begin_file(request.config, request.node.nodeid)


@pytest.fixture
def warm_programs(monkeypatch):
    """The programs that this test starts find the kernels that earlier ones of this run have compiled."""
    for name, text in sharing.programs_cache().items():
        monkeypatch.setenv(name, text)


@pytest.fixture
def usual_collection(monkeypatch):
    """The programs that this test starts collect garbage as a user's do: for memory, finalizers and a process's end."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(OTHER_PATHS))


@pytest.fixture
def ctrl_c():
    """Presses Ctrl-C a moment after a function, which is called on another thread, has returned."""

    def press_after(wait):
        threading.Thread(target=lambda: (wait(), time.sleep(0.02), _thread.interrupt_main()), daemon=True).start()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
    yield press_after
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def no_validation_messages():
    yield
    messages, validation_messages[:] = validation_messages[:], []
    assert not messages, "\n".join(messages[:5])


@pytest.fixture
def new_process(monkeypatch):
    """Forgets the code and the registries that this process has loaded, now and whenever it is called."""

    def forget():
        monkeypatch.setattr(kernel_store, "_loaded", BoundedCache(kernel_store.MAX_KERNELS))
        monkeypatch.setattr(registries, "_loaded", {})
        registries._open_or_warn.cache_clear()

    forget()
    return forget


@pytest.fixture
def new_engine(backend_name):
    """Makes engines of one backend. A test that takes this, or `engine`, runs on every backend."""
    return CpuEngine if backend_name == "cpu" else functools.partial(new_gpu_engine, backend_name)


@pytest.fixture
def engine(new_engine):
    return new_engine()


@pytest.fixture
def target_engine(target_name):
    """An engine for each instruction set that this machine runs, and for each GPU stack."""
    return new_gpu_engine(target_name) if target_name in STACKS else CpuEngine(target=target_name)


@pytest.fixture
def gpu(stack_name):
    return new_gpu_engine(stack_name)


@pytest.fixture
def vulkan():
    """An engine on the default stack, for what only the Vulkan runtime promises."""
    return new_gpu_engine()


@pytest.fixture
def only_general(monkeypatch):
    """Makes an engine take general variants, each of which must be one that a scan builds from the kernel alone."""

    def restrict(engine):
        monkeypatch.setattr("exprc.engines.cpu.executable.cpu_jobs", lambda *given: ())
        monkeypatch.setattr(
            "exprc.engines.gpu.backend.DispatchPlanner", lambda *given: DispatchPlanner(*given[:3], True)
        )
        monkeypatch.setattr(
            "exprc.tracing.loops.serial.Wishes", lambda *given: Wishes(*given)._replace(is_general=True)
        )
        backend, get, names = engine._backend, engine._backend.store.get, set()
        targets = [TARGETS[engine.target]] if hasattr(engine, "target") else []
        devices = Devices(targets, [] if targets else [backend.profile], "")

        def load(plan, arguments, load=backend.load):
            names.update(job.name for x in plan.launches for job in general_jobs(x.kernel, devices))
            return load(plan, arguments)

        def checked_get(job, key):
            assert key is None or type(job) is SerialJob or job.name in names
            return get(job, key)

        backend.load, backend.store.get = load, checked_get
        return engine

    return restrict
