import logging
import os
import signal

import pytest
from hypothesis import settings

from tests import reference

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the whole run, so that each graph is traced once and the user's cache is left alone."""
    os.environ["SDGRAPH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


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
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, handler)
