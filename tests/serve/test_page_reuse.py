"""Reusing a picture's settings makes that picture again, or says what is missing."""

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from selenium.webdriver.support.select import Select

from sdgraph.api.infotext import pixel_hash
from sdgraph.serve.page_reuse import request_from
from tests import add_ons
from tests.browsing import soon
from tests.doubles.painter import seed_of

pytestmark = pytest.mark.slow

LARGE_SEED = 2**53 + 1
SAME = "The settings are filled in. Generate makes that picture again."
DIFFERS = "The settings are filled in, but the picture will differ: "
OURS = "a fox\nSteps: 9, Sampler: DDIM, CFG scale: 3.0, Seed: 5, Size: 64x64, Model: demo, RNG: CPU, sdgraph format: 3"


@pytest.fixture
def png_with(tmp_path):
    def write(text):
        (chunks := PngInfo()).add_text("parameters", text)
        Image.new("RGB", (8, 8)).save(file := tmp_path / "settings.png", pnginfo=chunks)
        return file

    return write


def message_after(page, action):
    page.run("for (const id of ['note', 'error']) window[id].textContent = ''")
    action()
    return soon(lambda: page.text("#note") or page.text("#error"))


def reuse_oldest(page):
    page.click("#gallery button:last-child")
    return message_after(page, lambda: page.click("#reuse"))


def start_from_shown(page):
    page.click("#redraw")
    soon(lambda: page.is_on_screen("#mask"))


def test_a_downloaded_picture_is_made_again_whatever_the_form_held(studio, page, download_folder):
    page.draw(1, prompt="<b id=injected>wide</b>", seed=LARGE_SEED, width=512, height=64, scale=4.5, sampler="Heun")
    assert f"Seed: {LARGE_SEED}" in page.text("#facts") and page.text("#caption") == "<b id=injected>wide</b>"
    assert page.is_on_screen("#picture") and page.one("#picture").value_of_css_property("object-fit") == "contain"
    page.click("#download")
    file = download_folder / f"seed-{LARGE_SEED}.png"
    soon(lambda: file.exists() and file.read_bytes().endswith(b"IEND\xaeB`\x82"))
    assert (seed_of(Image.open(file)), Image.open(file).size) == (1, (512, 64))
    page.fill(prompt="other", negative="fog", seed=3, scale=2, schedule="Karras", clip_skip=2, hires_scale=2)
    start_from_shown(page)
    assert (
        message_after(page, lambda: page.drop(file)) == f"{SAME} It had no picture to start from, so yours was removed."
    )
    page.draw(2)
    page.browser.delete_all_cookies()  # a visitor who has only the file
    page.fill(seed=4, sampler="DDIM", width=128)
    assert message_after(page, lambda: page.one("#read-file").send_keys(str(file))) == SAME
    page.draw(1)
    assert studio.requests[-3] == studio.requests[-2] == studio.requests[-1] and not page.all("#injected")


def test_one_picture_of_a_set_is_made_again_alone(studio, page):
    page.draw(3, seed=101, pictures=3)
    page.click("#gallery button:nth-child(2)")
    assert message_after(page, lambda: page.click("#reuse")) == SAME
    page.draw(4)
    assert studio.requests[-1] == studio.requests[-3] and "Seed: 102" in page.text("#facts")


def test_the_picture_to_start_from_the_mask_and_the_hint_come_back(studio, page, tmp_path):
    add_ons.picture(0, (200, 100)).save(photo := tmp_path / "photo.png")
    page.click("#add-unit")
    for selector in ("#units [type=file]", "#start-file"):
        page.one(selector).send_keys(str(photo))
    soon(lambda: page.is_on_screen("#mask") and page.all("#units img:not([hidden])"))
    page.paint()
    page.point_at("#units [name=module]")
    Select(page.one("#units [name=module]")).select_by_value("tile_resample")
    page.draw(1, strength=0.4)
    assert "Module: tile_resample" in page.text("#facts")
    for count, buttons in ((2, ["#clear-mask"]), (3, ["#remove-start", "#units button"])):
        for button in buttons:
            page.click(button)
        assert reuse_oldest(page) == SAME
        page.draw(count)
    first, *again = studio.requests[-3:]
    assert first.settings.mask and first.settings.control_image and again == [first, first]


def test_a_missing_picture_to_start_from_is_named_until_it_is_given(studio, page, png_with, tmp_path):
    for number in (0, 1):
        add_ons.picture(number, (64, 64)).save(tmp_path / f"{number}.png")
    hashes = f'Input hashes: "init_img: {pixel_hash(Image.open(tmp_path / "1.png"))}"'
    text = f"{OURS}, Denoising strength: 0.5, {hashes}"
    assert message_after(page, lambda: page.drop(png_with(text))) == f"{DIFFERS}it had a picture to start from."
    for number, message in ((0, f"{DIFFERS}it had another picture to start from."), (1, SAME)):
        page.one("#start-file").send_keys(str(tmp_path / f"{number}.png"))
        soon(lambda message=message: page.text("#note") == message)
        if number == 0:
            page.click("#remove-start")
    page.draw(1)
    settings = studio.requests[-1].settings
    assert (settings.size, settings.strength, settings.img2img_steps) == ((64, 64), 0.5, "original")
    masked = text.removesuffix('"') + ', mask: 0123456789"'
    assert message_after(page, lambda: page.drop(png_with(masked))) == f"{DIFFERS}it had a mask."


def test_settings_without_a_field_are_followed_and_can_be_removed(studio, page, png_with):
    text = f'{OURS}, Eta DDIM: 0.5, Fast: True, Guidance interval: "0.1, 0.7", Model hash: 0123456789'
    assert message_after(page, lambda: page.drop(png_with(text))) == SAME
    assert "Eta DDIM: 0.5" in page.text("#other")
    page.draw(1)
    settings = studio.requests[-1].settings
    assert (settings.eta, settings.fast, settings.guidance_interval) == (0.5, True, (0.1, 0.7))
    assert "may differ from the one that you reused: it had Model hash: 0123456789" in page.text("#note")
    page.click("#remove-other")
    page.draw(2)
    assert (studio.requests[-1].settings.eta, studio.requests[-1].settings.fast) == (0, False)


def test_an_a1111_picture_keeps_its_schedule_and_hires_size(studio, page, png_with):
    text = (
        "a fox\nNegative prompt: fog\nSteps: 12, Sampler: DPM++ 2M Karras, CFG scale: 7, Seed: 5, Size: 64x64, "
        "Model: demo, Denoising strength: 0.5, Hires resize: 192x128, Hires upscaler: R-ESRGAN 4x+, Version: v1.5.1"
    )
    message = message_after(page, lambda: page.drop(png_with(text)))
    assert message == f"{DIFFERS}its noise came from a GPU, and sdgraph draws noise on the CPU."
    page.draw(1)
    settings = studio.requests[-1].settings
    assert (settings.sampler, settings.schedule, settings.hires_strength) == ("dpmpp_2m", "karras", 0.5)
    assert "Size: 192x128" in page.text("#facts") and "Hires upscaler: RealESRGAN_x4plus" in page.text("#facts")


def test_the_page_reads_other_programs_quirks_as_the_command_line_does():
    start = "a fox\nSteps: 12, Sampler: Euler, Seed: 5, Size: 64x128, Denoising strength: 0.5, "
    request = request_from(f"{start}Schedule type: Beta, Hires upscale: 2, Hires resize: 0x0, Version: v1.10.1")
    assert (request["scheduler"], request["hr_scale"], "hr_resize_x" in request) == ("Beta Linear", "2", False)
    assert request_from(f"{start}Hires resize: 96x0")["hr_resize_y"] == "192"
    assert request_from(f"{start}First pass size: 0x0")["init_images"] == []


def test_variations_and_an_older_texts_sde_noise_are_followed(studio, page, png_with):
    text = OURS.replace("DDIM", "DPM++ 2M SDE, Schedule type: Karras")
    text += ", Variation seed: 40, Variation seed strength: 0.25"
    assert message_after(page, lambda: page.drop(png_with(text))) == SAME
    page.draw(2, pictures=2)
    assert message_after(page, lambda: page.click("#reuse")) == SAME
    page.draw(3)
    assert [request.items[0].variation_seed for request in studio.requests[-3:]] == [40, 41, 41]
    assert studio.requests[-1].settings.sde_noise == "independent"


def test_what_cannot_be_followed_is_named(page, png_with):
    for text, words in [
        (OURS.replace("Model: demo", "Model: dreams"), f"{DIFFERS}it had Model: dreams, not demo."),
        (f"{OURS}, Loras: paper:0.8, VAE: anime", f"{DIFFERS}it had Loras: paper:0.8; it had VAE: anime."),
        (OURS.replace("a fox", "<lora:absent:1>"), "can't be made yet. There is no LoRA named 'absent'"),
        (OURS.replace("Steps: 9", "Steps: 90"), "can't be made yet. Steps must be a whole number from 1 to 60."),
        (f'{OURS}, ControlNet 0: "Model: canny, Weight: 0.5"', "can't be made yet. Choose a hint for the ControlNet"),
        (OURS.replace("format: 3", "format: 99"), "from a newer sdgraph"),
        ("", "That picture holds no settings."),
    ]:
        assert words in message_after(page, lambda text=text: page.drop(png_with(text)))
