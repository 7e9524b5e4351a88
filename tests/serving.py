"""Servers on loopback for the tests: in this process with painted pictures, or the real command."""

import base64
import contextlib
import io
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import uvicorn
from PIL import Image

from sdgraph.api.options import ModelOptions
from sdgraph.serve.access import Access
from sdgraph.serve.app import make_app
from sdgraph.serve.limits import Limits
from sdgraph.serve.model_store import Folders, ModelStore
from sdgraph.serve.page_jobs import PageJobs
from sdgraph.serve.page_store import PageStore
from sdgraph.serve.request_log import RequestLog
from sdgraph.serve.service import Service
from sdgraph.workers.placement import Card
from sdgraph.workers.supervision import Supervision
from tests.doubles.painter import Studio


def until(condition, seconds=300, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value


def as_text(picture):
    picture.save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


@contextlib.contextmanager
def painted_server(
    devices=("cpu",),
    shapes=(),
    key=None,
    folders=None,
    options=None,
    paused=False,
    worker=None,
    page_dir=None,
    **limits,
):
    """`worker` is a class to use in place of the painter."""
    studio, store = Studio(), ModelStore(ModelOptions(**options or {}), Folders(**folders or {}))
    if paused:
        studio.open.clear()
    with (
        mock.patch("sdgraph.serve.model_worker.CardWorker", worker or studio),
        socket.create_server(("127.0.0.1", 0)) as listener,
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(PageStore(page_dir or Path(folder))) as page_store,
    ):
        cards = [Card(name, name, {}) for name in devices]
        service = Service(store, cards, Supervision(), list(shapes), Limits(**limits))
        jobs = PageJobs(service, page_store)
        app = make_app(service, Access("127.0.0.1", key), jobs, RequestLog(as_json=True))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        service.start(on_failure=lambda: None)
        thread.start()
        until(lambda: server.started and (paused or service.status()["status"] == "ready"))
        studio.requests.clear()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as http:
                yield SimpleNamespace(url=url, http=http, studio=studio, service=service, jobs=jobs)
        finally:
            service.close()
            server.should_exit = True
            thread.join()
            jobs.close()


@contextlib.contextmanager
def real_server(folder, *flags, program="sdgraph"):
    """With the `program` "tests.doubles.painter", the command is real and its workers are not."""
    log = folder / "server.log"
    command = [sys.executable, "-m", program, "serve", "--port", "0", "--page_dir", str(folder / "page"), *flags]
    with log.open("w") as output:
        process = subprocess.Popen(command, stderr=output, cwd=Path(__file__).parents[1])

    def alive():
        assert process.poll() is None, log.read_text()
        return True

    try:
        url = until(lambda: alive() and re.search(r"serving on (\S+)\n", log.read_text()))[1]
        with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
            until(lambda: time.sleep(0.05) or (alive() and http.get("/health").status_code == 200))
            yield SimpleNamespace(url=url, http=http, process=process, log=log)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
