"""The page's form, queue and messages, in a browser. The pictures are painted by a double."""

import math

import pytest
from selenium.webdriver import ActionChains, Keys

from sdgraph.workers.pool import CardWorker
from tests import add_ons
from tests.browsing import Page, preloaded, set_viewport, soon
from tests.doubles import quick_worker
from tests.serving import painted_server

pytestmark = pytest.mark.slow


@pytest.fixture
def photo(tmp_path):
    add_ons.picture(0, (200, 100)).save(file := tmp_path / "photo.png")
    return file


def start_from(page, file):
    page.run("document.getElementById('start').open = true")
    page.one("#start-file").send_keys(str(file))
    soon(lambda: page.is_on_screen("#mask"))


def seeds_drawn(studio):
    return [request.items[0].seed for request in studio.requests]


def test_a_job_and_its_settings_survive_a_reload_back_and_no_network(page_server, studio, page):
    page.fill(prompt="a kept prompt", seed=77, width=64, steps=9, pictures=3)
    studio.allowance = 1
    page.click("#generate")
    soon(lambda: page.status == "Picture 2 of 3, step 2 of 9." and len(page.all("#gallery img")) == 1)
    soon(lambda: page.all("#picture.preview"))
    for leave in (page.browser.refresh, lambda: (page.browser.get("about:blank"), page.browser.back())):
        leave()
        page.wait_until_ready()
        soon(lambda: page.status.startswith("Picture 2 of 3") and len(page.all("#gallery img")) == 1)
        assert (page.value("prompt"), page.value("seed")) == ("a kept prompt", "77")
    page.run("window.realFetch = fetch; window.fetch = () => Promise.reject(new TypeError('no network'))")
    soon(lambda: "No connection" in page.status)
    page.fill(seed=5, pictures=1)
    page.click("#generate")
    studio.allowance = math.inf
    soon(lambda: not page_server.service.scheduler.tasks())
    page.run("window.fetch = realFetch")
    page.wait_for_pictures(4)
    assert seeds_drawn(studio) == [77, 78, 79, 5]
    assert page.hosts_asked() == {page_server.url.removeprefix("http://")}


def test_no_press_is_dropped_and_a_wait_is_explained(page_server, studio, page):
    studio.open.clear()
    page.click("#generate")
    for activity, words in (("loading", "Loading the model"), ("restarting", "restarting"), ("capturing", "Capturing")):
        studio.activity = activity
        soon(lambda words=words: words in page.status)
    studio.activity, studio.step_total = "", 23
    page.run("for (const id of ['cancel', 'generate', 'cancel', 'generate', 'generate']) window[id].click()")
    soon(lambda: page.status == "Drawing, step 2 of 23. These settings turn 20 steps into 23. 1 more in your queue.")
    assert len(page_server.service.scheduler.tasks()) == 2
    studio.open.set()
    page.wait_for_pictures(2)


def test_cancel_stops_one_job_and_cancel_all_the_rest(page_server, studio, page):
    def queued():
        return [task.items[0].prompt for task in page_server.service.scheduler.tasks()]

    studio.open.clear()
    for prompt in "abcd":
        page.fill(prompt=prompt)
        page.click("#generate")
    soon(lambda: queued() == list("abcd") and page.status.startswith("Drawing"))
    page.double_click("#cancel")
    soon(lambda: queued() == list("bcd") and page.status.startswith("Drawing") and "2 more" in page.status)
    page.click("#queue li:nth-child(2) button")
    soon(lambda: queued() == list("bd") and "1 more" in page.status)
    page.click("#cancel-all")
    soon(lambda: not queued() and page.status == "Cancelled")


def test_cancel_stops_within_the_running_step_and_keeps_the_worker(browser, monkeypatch):
    quick_worker.install(monkeypatch)
    with painted_server(worker=CardWorker) as server:
        page, [before] = Page(browser, server.url), server.service.status()["workers"]
        for steps in (5, 7):
            page.fill(prompt="never end the second step", sampler="Euler", steps=steps)
            page.click("#generate")
            soon(lambda steps=steps: page.status == f"Drawing, step 2 of {steps}.")
            page.click("#cancel")
            soon(lambda: page.status == "Cancelled")
        assert server.service.status()["workers"][0]["pid"] == before["pid"]


@pytest.mark.parametrize("from_right", [None, 8], ids=["middle", "right end"])
def test_a_double_click_on_generate_makes_one_picture(page_server, studio, page, from_right):
    studio.open.clear()
    page.double_click("#generate", from_right=from_right)
    soon(lambda: page.status == "Drawing, step 2 of 20.")
    assert len(page_server.service.scheduler.tasks()) == 1
    studio.open.set()
    page.wait_for_pictures(1)


def test_a_bad_value_in_a_field_that_is_not_in_use_blocks_nothing(studio, page, photo):
    page.fill(hires_strength=70, refiner_start=80)
    start_from(page, photo)
    page.fill(strength=75)
    page.click("#generate")
    assert page.text("#error") == "Strength must be a number from 0 to 1."
    page.click("#remove-start")
    assert not page.text("#error")
    page.draw(1)
    page.reload()
    page.draw(2)
    settings = studio.requests[-1].settings
    assert (settings.init_image, settings.hires_scale, settings.refiner_start) == (None, None, None)


def test_an_empty_field_means_the_default_that_it_shows(studio, page):
    page.draw(1, scale="", steps="", width="", hires_scale=2, hires_strength="")
    request = studio.requests[-1]
    used = [request.items[0].scale, request.settings.steps, request.settings.width, request.settings.hires_strength]
    shown = [
        page.one(f"#{name}").get_attribute("placeholder") for name in ("scale", "steps", "width", "hires-strength")
    ]
    assert used == [3, 20, 128, 0.7] == list(map(float, shown))


def test_a_hires_picture_shows_its_real_size_and_can_be_started_from(studio, page):
    page.draw(1, hires_scale=2)
    assert "Size: 256x256" in page.text("#facts") and "First pass: 128x128" in page.text("#facts")
    page.click("#redraw")
    soon(lambda: page.value("width") == page.value("height") == "256")
    assert not page.one("#hires").is_displayed()
    page.draw(2)
    settings = studio.requests[-1].settings
    assert (settings.size, settings.init_image.size, settings.hires_scale) == ((256, 256), (256, 256), None)


def test_the_eraser_looks_on_and_is_off_for_the_next_picture(page, photo):
    def background():
        return page.one("#erase").value_of_css_property("background-color")

    start_from(page, photo)
    page.point_at("#erase")
    hovered = background()
    page.click("#erase")
    assert background() != hovered
    page.click("#remove-start")
    start_from(page, photo)
    assert page.one("#erase").get_attribute("aria-pressed") == "false"


def test_a_mask_a_controlnet_and_a_lora(studio, page, photo):
    page.fill(add_lora="ink")
    start_from(page, photo)
    page.paint()
    page.click("#add-unit")
    page.click("#generate")
    assert "Choose a hint" in page.text("#error")
    page.one("#units [type=file]").send_keys(str(photo))
    soon(lambda: page.all("#units img:not([hidden])"))
    page.reload()
    page.draw(1)
    request = studio.requests[-1]
    left, top, right, bottom = request.settings.mask.point(lambda level: 255 * (level > 128)).getbbox()
    width, height = request.settings.size
    assert width > height and 0 < left < right < width / 2 and 0 < top < height / 2 < bottom < height
    assert request.items[0].prompt.endswith("<lora:ink:1>") and "Model: canny" in page.text("#facts")


def test_add_ons_that_stay_loaded_are_not_listed_in_later_pictures(studio, page, photo):
    page.click("#add-unit")
    page.one("#units [type=file]").send_keys(str(photo))
    soon(lambda: page.all("#units img:not([hidden])"))
    page.draw(1, refiner="other")
    assert "File hashes: other: 0123456789, canny: 0123456789" in page.text("#facts")
    page.click("#units button")
    page.draw(2, refiner="")
    assert studio.painters[-1].options.refiner and "File hashes" not in page.text("#facts")


def test_switching_models_keeps_ones_own_values_and_says_what_changed(page):
    page.fill(scale=4, sampler="Heun", model="large")
    soon(lambda: page.is_on_screen("#note"))
    assert page.text("#note") == (
        "For large, the page changed Width to 256, Height to 256; and kept your Guidance 4 (its default is 5)."
    )
    assert [page.value(name) for name in ("width", "scale", "sampler")] == ["256", "4", "Heun"]
    assert not page.text("#model-note") and not page.one("#more-models").is_displayed()
    page.fill(model="demo-eps")
    soon(lambda: "draws only noise" in page.text("#model-note") and page.is_on_screen("#model-note"))
    page.fill(model="other")  # it has no yaml
    soon(lambda: page.value("width") == "")
    page.draw(1)
    assert "Model: other" in page.text("#facts")


def test_errors_and_warnings_are_in_sight_and_in_the_pages_words(studio, page, tmp_path):
    page.draw(1)
    for fields, message in [
        ({"steps": 61}, "Steps must be a whole number from 1 to 60."),
        ({"steps": 5, "width": 100}, "Width must be a multiple of 8 from 16 to 512."),
        ({"width": 128, "hires_scale": 5}, "Enlarge by must be a number from 1 to 4.0, not 5.0"),
        ({"hires_scale": "", "prompt": "<lora:absent>"}, "There is no LoRA named 'absent'"),
    ]:
        page.fill(**fields)
        assert not page.text("#error"), "correcting a field removes its error"
        page.click("#generate")
        soon(lambda message=message: page.text("#error") == message and page.is_on_screen("#error"))
        soon(lambda: page.status == "Done" and not page.one("#status").is_displayed())
    (tmp_path / "notes.png").write_text("no picture")
    page.one("#read-file").send_keys(str(tmp_path / "notes.png"))
    soon(lambda: "not a PNG" in page.text("#error"))
    page.fill(prompt="a fox")
    studio.broken.add("cpu")
    page.click("#generate")
    soon(lambda: page.text("#error") == "The card is broken; see errors.log")
    page.reload()
    soon(lambda: page.all("#gallery img"))
    assert not page.text("#error"), "a failure is reported once"
    studio.broken.clear()
    studio.warnings = ["<hypernet:x> is left out"]
    studio.fallbacks.append({"stage": "unet_step", "from": "fx", "to": "eager", "error": "it failed", "fix": "Mend"})
    page.draw(2)
    assert page.text("#warnings") == "<hypernet:x> is left out" and "Mend" in page.text("#fallbacks")
    assert page.is_on_screen("#warnings") and page.is_on_screen("#fallbacks") and not page.text("#error")


def test_the_page_works_when_the_browser_refuses_to_store(page):
    refuse = """() => { for (const name of ["localStorage", "indexedDB"]) {
        Object.defineProperty(window, name, {get() { throw new DOMException("denied", "SecurityError"); }}) } }"""
    with preloaded(page.browser, refuse):
        page.reload()
    assert page.text("#note") == "This browser doesn't let the page store your settings."
    page.draw(1, prompt="a fox")
    assert not page.problems()
    page.reload()  # so that the fixture can clear the storage


def test_settings_of_the_first_release_open_and_newer_ones_are_left_alone(page):
    page.run("""localStorage.settings = '{"values": {"prompt": "old"}, "open": []}'""")
    page.reload()
    assert page.value("prompt") == "old"
    newer = '{"format": 2, "values": {"prompt": "new"}}'
    page.run("localStorage.settings = arguments[0]", newer)
    page.reload()
    assert "newer sdgraph" in page.text("#note") and page.value("prompt") != "new"
    assert page.run("return localStorage.settings") == newer


def test_the_key_is_asked_for_in_words_or_taken_from_the_address(browser):
    with painted_server(key="sésame") as server:
        page = Page(browser, server.url, is_open=False)
        soon(lambda: page.is_on_screen("#key") and "needs a key" in page.text("#key-dialog"))
        page.one("#key").send_keys("barley", Keys.ENTER)
        soon(lambda: "That key is wrong" in page.text("#key-error") and page.is_on_screen("#key-error"))
        ActionChains(browser).send_keys("sésame", Keys.ENTER).perform()
        page.wait_until_ready()
        page.draw(1)
        assert "--ckpt_dir" in page.text("#more-models") and page.one("#more-models").is_displayed()
        page.reload()
        soon(lambda: page.run("return picture.naturalWidth") == 128)
        status = browser.execute_async_script(
            "fetch('report', {credentials: 'omit'}).then((r) => arguments[0](r.status))"
        )
        assert status == 401 and not page.problems()
    with painted_server(key="open%sesame") as server:
        page = Page(browser, server.url.replace("//", "//me:open%25sesame@"))
        page.draw(1)
        soon(lambda: page.run("return picture.naturalWidth") == 128)


def test_on_a_phone_the_work_comes_into_view(studio, page):
    set_viewport(page.browser, 390, 780)
    try:
        studio.open.clear()
        assert page.is_on_screen("#prompt") and page.is_on_screen("#generate")
        page.one("#generate").click()
        soon(lambda: page.is_on_screen("#status") and page.all("#picture.preview") and page.is_on_screen("#picture"))
        studio.open.set()
        soon(lambda: page.status == "Done" and page.is_on_screen("#picture") and page.is_on_screen("#download"))
        assert page.run("return document.documentElement.scrollWidth") <= 390
    finally:
        set_viewport(page.browser)
