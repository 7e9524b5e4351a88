"""The page's tests share one browser and one server, whose pictures are painted by a double."""

import math
import shutil

import pytest

from sdgraph.host.paths import bundled
from tests.browsing import Page, open_browser, soon
from tests.serving import painted_server

_FORGET_EVERYTHING = """try {
        localStorage.clear();
        Storage.prototype.setItem = () => {};
        const opening = indexedDB.open("sdgraph");
        opening.onsuccess = () => {
            const transaction = opening.result.transaction("kept", "readwrite");
            transaction.objectStore("kept").clear();
            transaction.oncomplete = () => arguments[0]();
        };
    } catch {
        arguments[0]();
    }"""


@pytest.fixture(scope="package")
def download_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="package")
def shared_browser(download_folder):
    with open_browser(download_folder) as opened:
        yield opened


@pytest.fixture
def browser(shared_browser):
    """After the test, the browser forgets the page that it was on, and that page must have had no uncaught error."""
    yield shared_browser
    problems = shared_browser.execute_script("return window.problems ?? []")
    shared_browser.execute_async_script(_FORGET_EVERYTHING)
    shared_browser.get("about:blank")
    shared_browser.storage.delete_cookies()
    assert not problems


@pytest.fixture(scope="module")
def page_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ("loras/ink", "nets/canny", "models/other", "models/large", "upscalers/RealESRGAN_x4plus"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(bundled("ckpt", "demo.safetensors"), folder / f"{name}.safetensors")
    shutil.copy(bundled("ckpt", "demo-eps.safetensors"), folder / "models")
    shutil.copy(bundled("configs", "demo-eps.yaml"), folder / "models")
    config = bundled("configs", "demo.yaml").read_text()
    (folder / "models/large.yaml").write_text(config.replace("size: 128", "size: 256").replace("e: 3.0", "e: 5.0"))
    folders = {"ckpt": folder / "models", "controlnet": folder / "nets"}
    options = {"lora_dir": str(folder / "loras"), "upscaler_dir": str(folder / "upscalers")}
    with painted_server(folders=folders, options=options, steps=60, side=512) as running:
        yield running


@pytest.fixture
def page(browser, page_server):
    """The page, as a new visitor gets it."""
    studio, scheduler = page_server.studio, page_server.service.scheduler
    before = dict(vars(studio))
    yield Page(browser, page_server.url)
    for task in scheduler.tasks():
        scheduler.cancel(task)
    soon(lambda: not any(worker.tasks for worker in page_server.service._workers))
    vars(studio).update(before, requests=[], broken=set(), fallbacks=[], allowance=math.inf)
    studio.open.set()


@pytest.fixture
def studio(page_server):
    return page_server.studio
