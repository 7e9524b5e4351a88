"""The page in headless Chromium. The pictures are painted by a double; test_serve_real.py uses the model."""

import pytest
from PIL import Image

from tests.browsing import Page, chromium
from tests.doubles.painter import seed_of
from tests.serving import painted_server, until

pytestmark = pytest.mark.slow


def test_progress_cancel_gallery_download_and_fallbacks(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(folder := tmp_path / "page"))
    folder.mkdir()
    from sdgraph.serve.page import mount

    with painted_server(page=lambda app, service: mount(app, service, folder)) as server, chromium(tmp_path) as browser:
        error = "<img src=x id=injected> failed"
        server.studio.fallbacks.append(
            {"stage": "unet_step", "from": "fx", "to": "eager", "error": error, "fix": "Mend"}
        )
        page = Page(browser, server.url)
        page.fill(seed=77, width=64, steps=9, pictures=2)

        server.studio.open.clear()
        page.click("#generate")
        until(lambda: "step 1 of 9" in page.status, 60)
        page.click("#cancel")
        until(lambda: page.status == "Cancelled", 60)
        assert not server.service.scheduler.tasks()

        server.studio.open.set()
        page.click("#generate")
        until(lambda: page.status == "Done" and len(page.all("#gallery img")) == 2, 60)
        page.click("#gallery img")
        page.click("#gallery [aria-label=Download]")
        picture = Image.open(until(lambda: next(tmp_path.glob("seed-77.png"), None), 60))
        assert (seed_of(picture), picture.size) == (77, (64, 128)) and "Seed: 77," in picture.info["parameters"]

        page.fill(width=100)
        page.click("#generate")
        until(lambda: "multiple of 8" in page.status, 60)
        until(lambda: error in page.text("#fallbacks") and "Mend" in page.text("#fallbacks"), 60)
        assert not page.all("#injected")
        assert page.hosts_asked() == {server.url.removeprefix("http://")}

        (secret := tmp_path / "secret.txt").write_text("secret")
        assert server.http.get(f"/gradio_api/file={secret}").status_code == 403
        assert server.http.post("/gradio_api/upload", files={"files": b"x"}).status_code == 404
