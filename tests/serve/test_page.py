"""The page in headless Chromium. The pictures are painted by a double; test_real.py uses the model."""

import math
import shutil

import httpx
import pytest
from PIL import Image
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select

from sdgraph.host.paths import bundled
from tests import add_ons
from tests.browsing import Page, chromium
from tests.doubles.painter import seed_of
from tests.serving import painted_server, until

pytestmark = pytest.mark.slow

LARGE_SEED = 2**53 + 1


@pytest.fixture
def server(tmp_path):
    for name in ("loras/ink", "nets/canny", "models/other"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(bundled("ckpt", "demo.safetensors"), tmp_path / f"{name}.safetensors")
    folders = {"ckpt": tmp_path / "models", "controlnet": tmp_path / "nets"}
    with painted_server(folders=folders, options={"lora_dir": str(tmp_path / "loras")}, steps=60, side=512) as running:
        yield running


@pytest.fixture
def page(server, tmp_path):
    with chromium(tmp_path) as browser:
        yield Page(browser, server.url)
        assert not [entry for entry in browser.get_log("browser") if entry["source"] != "network"]


def soon(condition):
    return until(condition, 30)


def draw(page, pictures):
    page.click("#generate")
    soon(lambda: page.status == "Done" and len(page.all("#gallery img")) == pictures)


def go_offline(page, offline):
    page.browser.set_network_conditions(offline=offline, latency=0, throughput=-1)


def test_a_job_and_its_settings_survive_a_reload_back_and_no_network(server, page):
    page.fill(prompt="a kept prompt", seed=77, width=64, steps=9, pictures=3)
    server.studio.allowance = 1
    page.click("#generate")
    soon(lambda: page.status == "Picture 2 of 3, step 2 of 9" and len(page.all("#gallery img")) == 1)
    soon(lambda: page.all("#picture.preview"))
    for leave in (page.browser.refresh, lambda: (page.browser.get("about:blank"), page.browser.back())):
        leave()
        page.wait_until_ready()
        soon(lambda: page.status.startswith("Picture 2 of 3") and len(page.all("#gallery img")) == 1)
        assert (page.value("prompt"), page.value("seed")) == ("a kept prompt", "77")
    go_offline(page, True)
    soon(lambda: "No connection" in page.status)
    page.fill(seed=5, pictures=1)
    page.click("#generate")
    server.studio.allowance = math.inf
    soon(lambda: not server.service.scheduler.tasks())
    go_offline(page, False)
    soon(lambda: page.status == "Done" and len(page.all("#gallery img")) == 4)
    assert [request.items[0].seed for request in server.studio.requests] == [77, 78, 79, 5]
    assert page.hosts_asked() == {server.url.removeprefix("http://")}


def test_no_press_is_dropped_and_a_wait_is_explained(server, page):
    server.studio.open.clear()
    page.click("#generate")
    for activity, words in (("loading", "Loading the model"), ("restarting", "restarting"), ("capturing", "Capturing")):
        server.studio.activity = activity
        soon(lambda words=words: words in page.status)
    page.click("#cancel")
    soon(lambda: "capture runs to its end" in page.status)
    server.studio.activity = ""
    page.browser.execute_script("for (const id of ['generate', 'cancel', 'generate', 'generate']) window[id].click()")
    soon(lambda: "1 more in your queue" in page.status and len(server.service.scheduler.tasks()) == 2)
    server.studio.open.set()
    soon(lambda: page.status == "Done" and len(page.all("#gallery img")) == 2)


def test_a_picture_shows_its_settings_and_gives_them_back(server, page, tmp_path):
    page.fill(prompt="<b id=injected>wide</b>", seed=LARGE_SEED, width=512, height=64, scale=4.5)
    Select(page.one("#sampler")).select_by_value("Heun")
    draw(page, 1)
    assert f"Seed: {LARGE_SEED}" in page.text("#facts") and page.text("#caption") == "<b id=injected>wide</b>"
    assert page.is_on_screen("#picture") and page.one("#picture").value_of_css_property("object-fit") == "contain"
    page.click("#download")
    file = soon(lambda: next(tmp_path.glob(f"seed-{LARGE_SEED}.png"), None))
    assert (seed_of(Image.open(file)), Image.open(file).size) == (1, (512, 64))
    for give_back, count in (
        (lambda: page.click("#reuse"), 2),
        (lambda: page.one("#read-file").send_keys(str(file)), 3),
    ):
        page.click("#gallery button:last-child")
        page.fill(prompt="other", seed=3, width=64, scale=2)
        draw(page, count)
        assert page.text("#caption") == "other", "a finished job shows its own picture"
        page.click("#gallery button:last-child")
        give_back()
        soon(lambda: page.value("seed") == str(LARGE_SEED))
        assert [page.value(name) for name in ("width", "scale", "sampler")] == ["512", "4.5", "Heun"]
    assert not page.all("#injected")
    address = page.one("#download").get_attribute("href")
    with httpx.Client(trust_env=False) as stranger:
        assert (
            stranger.get(address).status_code == 404
            and stranger.get(f"{server.url}/page/state").json()["pictures"] == []
        )
    page.click("#delete")
    soon(lambda: len(page.all("#gallery img")) == 2)


def test_a_mask_a_controlnet_a_lora_and_another_model(server, page, tmp_path):
    add_ons.picture(0, (200, 100)).save(file := tmp_path / "photo.png")
    Select(page.one("#add-lora")).select_by_value("ink")
    page.click("#start summary")
    page.one("#start-file").send_keys(str(file))
    soon(lambda: page.is_on_screen("#mask") and page.value("width") != "128")
    brush = ActionChains(page.browser).move_to_element_with_offset(page.one("#mask"), -100, 0)
    brush.click_and_hold().move_by_offset(30, 0).release().perform()
    page.click("#control summary")
    page.click("#add-unit")
    page.click("#generate")
    assert "Choose a hint" in page.text("#error")
    page.one("#units [type=file]").send_keys(str(file))
    soon(lambda: page.all("#units img:not([hidden])"))
    page.browser.refresh()
    page.wait_until_ready()
    draw(page, 1)
    request = server.studio.requests[-1]
    left, top, right, bottom = request.settings.mask.point(lambda level: 255 * (level > 128)).getbbox()
    width, height = request.settings.size
    assert width > height and 0 < left < right < width / 2 and 0 < top < height / 2 < bottom < height
    assert request.items[0].prompt.endswith("<lora:ink:1>") and "Model: canny" in page.text("#facts")
    Select(page.one("#model")).select_by_value("other")
    soon(lambda: page.value("width") == "")
    draw(page, 2)
    assert "Model: other" in page.text("#facts")


def test_errors_and_warnings_are_in_sight_and_in_the_pages_words(server, page, tmp_path):
    for fields, message in [
        ({"steps": 61}, "Steps must be a whole number from 1 to 60."),
        ({"steps": 5, "width": 100}, "Width must be a multiple of 8 from 16 to 512."),
        ({"width": 128, "hires_scale": 5}, "Enlarge by must be a number from 1 to 4.0, not 5.0"),
        ({"hires_scale": "", "prompt": "<lora:absent>"}, "There is no LoRA named 'absent'"),
    ]:
        page.fill(**fields)
        page.click("#generate")
        soon(lambda message=message: page.text("#error") == message and page.is_on_screen("#error"))
    (tmp_path / "notes.png").write_text("no picture")
    page.one("#read-file").send_keys(str(tmp_path / "notes.png"))
    soon(lambda: "not a PNG" in page.text("#error"))
    page.fill(prompt="a fox")
    server.studio.broken.add("cpu")
    page.click("#generate")
    soon(lambda: page.text("#error") == "The card is broken; see errors.log")
    server.studio.broken.clear()
    server.studio.warnings = ["<hypernet:x> is left out"]
    server.studio.fallbacks.append(
        {"stage": "unet_step", "from": "fx", "to": "eager", "error": "it failed", "fix": "Mend"}
    )
    draw(page, 1)
    assert page.text("#warnings") == "<hypernet:x> is left out" and "Mend" in page.text("#fallbacks")
    assert page.is_on_screen("#warnings") and page.is_on_screen("#fallbacks") and not page.text("#error")


def test_on_a_phone_the_work_comes_into_view(server, tmp_path):
    with chromium(tmp_path, phone=True) as browser:
        page = Page(browser, server.url)
        server.studio.open.clear()
        assert page.is_on_screen("#prompt") and page.is_on_screen("#generate")
        page.one("#generate").click()
        soon(lambda: page.is_on_screen("#status") and page.all("#picture.preview") and page.is_on_screen("#picture"))
        server.studio.open.set()
        soon(lambda: page.status == "Done" and page.is_on_screen("#picture") and page.is_on_screen("#download"))
        assert browser.execute_script("return document.documentElement.scrollWidth") == 390
