"""The page never loses a picture or a job: deleting, limits, a full disk, crashes and restarts."""

import errno
import math
import signal
from dataclasses import replace

import httpx
import pytest

from sdgraph.serve import page_store
from tests.browsing import Page, soon
from tests.serving import real_server

pytestmark = pytest.mark.slow


def seeds(page):
    """Return the seeds of the pictures that the server has for this browser, oldest first."""
    state = page.browser.execute_async_script("fetch('page/state').then((reply) => reply.json()).then(arguments[0])")
    return [int(picture["fields"]["Seed"]) for picture in state["pictures"]]


def shown_seed(page):
    return int(page.run("return document.getElementById('download').download")[5:-4])


def test_a_double_click_deletes_one_picture_and_deleting_can_be_undone(page):
    page.draw(4, seed=1, pictures=4)
    for gap, left in ((0.15, [2, 3, 4]), (0.3, [3, 4])):
        page.click("#gallery button:last-child")
        page.double_click("#delete", gap)
        page.wait_for_pictures(len(left))
        assert seeds(page) == left and shown_seed(page) == left[0]
    page.reload()
    soon(lambda: page.text("#deleted-count") == "2 deleted pictures are kept for a day." and page.is_on_screen("#undo"))
    for back in ([2, 3, 4], [1, 2, 3, 4]):
        page.click("#undo")
        page.wait_for_pictures(len(back))
        assert seeds(page) == back and shown_seed(page) == back[0]
    soon(lambda: page.run("return picture.naturalWidth") == 128 and not page.one("#undo").is_displayed())


def test_new_pictures_do_not_replace_the_chosen_one(studio, page):
    page.draw(2, seed=1, pictures=2)
    studio.allowance = 0
    page.fill(seed=10)
    page.click("#generate")
    soon(lambda: page.all("#picture.preview"))
    page.click("#gallery button:last-child")
    studio.allowance = 1
    soon(lambda: len(page.all("#gallery img")) == 3 and page.status.startswith("Picture 2 of 2, step"))
    assert shown_seed(page) == 1 and page.is_on_screen("#download") and page.is_on_screen("#follow")
    studio.allowance = 1
    page.wait_for_pictures(4)
    page.click("#delete")
    page.wait_for_pictures(3)
    assert seeds(page) == [2, 10, 11]


def test_pointing_at_delete_holds_the_newest_picture(studio, page):
    page.draw(1, seed=1)
    studio.allowance, studio.previews = 0, {}
    page.fill(seed=2)
    page.click("#generate")
    soon(lambda: page.status.startswith("Drawing"))
    page.point_at("#delete")
    studio.allowance = math.inf
    page.wait_for_pictures(2)
    page.click("#delete")
    page.wait_for_pictures(1)
    assert seeds(page) == [2]


def test_another_visitor_gets_nothing(page_server, page):
    page.draw(2, prompt="private", pictures=2)
    page.click("#delete")
    page.wait_for_pictures(1)
    address = page.one("#download").get_attribute("href")
    with httpx.Client(base_url=page_server.url, trust_env=False, verify=False) as stranger:
        assert stranger.get(address).status_code == stranger.post("/page/undelete").status_code == 404
        assert stranger.get(address.replace("pictures", "settings")).status_code == 404
        stranger.delete(address)
        state = stranger.get("/page/state").json()
    assert (state["pictures"], state["jobs"], state["deleted"]) == ([], [], 0) and len(seeds(page)) == 1


def test_at_a_limit_the_page_says_so_and_drops_nothing(page_server, page, monkeypatch):
    service = page_server.service
    monkeypatch.setattr(service, "limits", replace(service.limits, page_pictures=2))
    page.draw(2, seed=1, pictures=2)
    message = "This server keeps 2 pictures for you, and you have 2. Delete some to make more."
    assert page.text("#warnings") == message
    page.fill(seed=3, pictures=1)
    page.click("#generate")
    soon(lambda: page.text("#error") == message)
    assert seeds(page) == [1, 2]
    page.click("#delete")
    soon(lambda: not page.text("#warnings"))
    page.draw(2)
    monkeypatch.setattr(service, "limits", replace(service.limits, page_pictures=9, page_mb=0))
    page.fill(seed=4)
    page.click("#generate")
    soon(lambda: "for everyone's pictures are full" in page.text("#error"))
    assert seeds(page) == [1, 3]


def test_a_picture_waits_in_memory_while_the_disk_is_full(page, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(page_store, "write_new", refuse)
    page.click("#generate")
    soon(lambda: "isn't saved yet" in page.status and "No space left" in page.status)
    monkeypatch.undo()
    page.wait_for_pictures(1)


def test_pictures_and_jobs_outlast_a_crash_and_a_second_ctrl_c(browser, tmp_path, monkeypatch):
    def server(pictures, *flags):
        monkeypatch.setenv("PAINTER_ALLOWANCE", str(pictures + 1))  # and one for the warm-up
        return real_server(tmp_path, "--device", "cpu", *flags, program="tests.doubles.painter")

    with server(2) as first:
        page, port = Page(browser, first.url), first.url.rpartition(":")[2]
        page.fill(pictures=4)  # with a random seed, which the restart must not draw again
        page.click("#generate")
        soon(lambda: page.status.startswith("Picture 3 of 4, step"))
        page.fill(seed=7, pictures=1)
        page.click("#generate")
        soon(lambda: first.http.get("/report").json()["waiting"])
        seed = seeds(page)[0]
        first.process.kill()
        soon(lambda: page.status == "No connection. Your job is kept; trying again…")
    with server(1, "--port", port) as second:
        soon(lambda: len(page.all("#gallery img")) == 3 and "step" in page.status)
        second.process.send_signal(signal.SIGINT)
        soon(lambda: "Ctrl-C stops at once" in second.log.read_text())
        page.fill(seed=8)
        page.click("#generate")
        second.process.send_signal(signal.SIGINT)
        assert second.process.wait(30) == 0 and "Traceback" not in second.log.read_text()
    with server(math.inf, "--port", port):
        page.wait_for_pictures(6)
        assert sorted(seeds(page)) == sorted([seed, seed + 1, seed + 2, seed + 3, 7, 8]) and not page.text("#error")
        page.reload()
        page.click("#gallery button:last-child")
        soon(lambda: page.run("return picture.naturalWidth") == 128 and shown_seed(page) == seed)
