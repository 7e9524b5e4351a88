"""A real server whose model is a video model from separate files."""

import base64

import pytest

from sdgraph.api.video import Video
from tests import add_ons, downloads
from tests.browsing import Page
from tests.serving import as_text, real_server, until

pytestmark = pytest.mark.slow

SHORT = {"steps": 2, "width": 64, "height": 64, "frames": 5}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    files = (
        "--ckpt",
        downloads.write("wan_5b", folder)[2][0],
        "--models_dir",
        folder,
        "--tokenizer",
        folder / "tokenizer",
    )
    with real_server(folder, *map(str, files), "--device", "cpu", "--backend", "eager", "--max_frames", "9") as running:
        yield running


def test_the_apis(server):
    for route, more in (("txt2img", {}), ("img2img", {"init_images": [as_text(add_ons.picture(0))]})):
        reply = server.http.post(f"/sdapi/v1/{route}", json=SHORT | more | {"prompt": "a fox"})
        assert reply.status_code == 200, reply.text
        video = Video(base64.b64decode(reply.json()["images"][0]), (64, 64), {})
        assert [frame.size for frame in video.frames()] == [(64, 64)] * 5
    assert "--max_frames" in server.http.post("/sdapi/v1/txt2img", json=SHORT | {"frames": 13}).json()["detail"]
    assert "makes videos" in server.http.post("/v1/images/generations", json={"prompt": "a fox"}).json()["detail"]


def test_the_page_plays_the_video(server, browser, download_folder):
    page = Page(browser, server.url)
    assert [page.value(name) for name in ("width", "height", "frames", "fps")] == ["1280", "704", "121", "24"]
    page.fill(prompt="a fox", seed=3, fps=5, **SHORT)
    page.click("#generate")
    until(lambda: browser.execute_script("return document.getElementById('video').duration") == 1, 60)
    assert page.is_on_screen("#video") and not page.one("#picture").is_displayed()
    page.click("#download")
    until(lambda: (download_folder / "seed-3.mp4").exists(), 30)
