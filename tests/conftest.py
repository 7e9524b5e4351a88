import gc
import logging
import multiprocessing
import os
import signal
import traceback

import pytest
from hypothesis import settings

from sdgraph.host import logs
from sdgraph.host.disk_cache import DiskCache
from tests import reference

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Triton reads this at its import. These are the drivers' nodes of NVIDIA and AMD.
if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--kernels", help="the variant of the C kernels that their tests use; see tests/variants.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the libraries' objects, which stay for good: each pass over them takes 0.5 s."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory, pytestconfig):
    """One cache for the whole run, so that each graph is traced once and the user's cache is left alone.

    The C kernels are in a shipped cache. Each test with an empty cache would otherwise take seconds to compile them.
    So are their timings, since one that is made on more threads than there are cores can turn them off.
    """
    from sdgraph.runtime.targets.cpu.kernels import calibration, library

    os.environ["SDGRAPH_CACHE_DIR"] = str(pytestconfig.cache.mkdir("sdgraph") / "kernels")  # kept between runs
    if kernels := library.load():
        calibration.relative_speed(calibration.fastest(kernels))
    DiskCache().export_to(shipped := tmp_path_factory.mktemp("shipped"))
    os.environ["SDGRAPH_SHIPPED_CACHE"] = str(shipped)
    os.environ["SDGRAPH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def kernels(request, tmp_path_factory):
    """The operators use this processor's C kernels, on three threads."""
    from sdgraph.runtime.targets.cpu.kernels import library
    from tests import variants

    with variants.using(request.config.getoption("kernels") or library.load().name, tmp_path_factory.getbasetemp()):
        yield


@pytest.fixture
def traces(monkeypatch):
    """The class of each module that is traced."""
    from sdgraph.runtime.specialization import Specialization

    found, trace = [], Specialization._trace_with

    def noting(self, *arguments):
        found.append(type(self.module.owner).__name__)
        return trace(self, *arguments)

    monkeypatch.setattr(Specialization, "_trace_with", noting)
    return found


@pytest.fixture
def restores_trust():
    """`sdgraph.trust` holds for the process, which later tests share."""
    from sdgraph.runtime.guards import libraries

    yield
    for packages in (libraries.LIBRARIES, libraries._known, libraries.trusted):
        packages -= set(libraries.trusted)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint("sd1") is the path of that reference model's seeded weights."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return lambda name: reference.write_checkpoint(name, folder)


@pytest.fixture(autouse=True)
def undo_command_line_settings():
    """`main` takes over the log and SIGTERM, which later tests in this process must not inherit."""
    log, handler = logging.getLogger("sdgraph"), signal.getsignal(signal.SIGTERM)
    yield
    logs._log_once.cache_clear()
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, handler)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A process can register one simulated device, for good, so each such test runs in a fork."""
    if not pyfuncitem.get_closest_marker("simulated"):
        return None
    import diffusers.models.unets.unet_2d_condition  # noqa: F401  # once, and not in every fork
    import networkx  # noqa: F401  # torch.compile imports it at its first use
    import open_clip  # noqa: F401
    import torch

    from tests.doubles import simulated

    if not simulated.AVAILABLE:
        pytest.skip("this torch can't register a device from Python")
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run():
        gc.freeze()  # or a collection would copy the parent's memory, page by page
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        try:
            with torch.no_grad():
                pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames})
        except BaseException:
            writer.send(traceback.format_exc())
        else:
            writer.send("")

    child = context.Process(target=run)
    child.start()
    writer.close()
    try:
        failure = reader.recv()
    except EOFError:
        failure = "the test's process died"
    child.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
