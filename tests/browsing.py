"""A headless browser that can reach 127.0.0.1 and nothing else: Chromium, or Firefox with TEST_BROWSER=firefox."""

import base64
import contextlib
import os
import shutil
import time
from urllib.parse import urlsplit

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from tests.serving import until

IS_FIREFOX = os.environ.get("TEST_BROWSER") == "firefox"
_DOUBLE_CLICK_SECONDS = 0.5
_CHROMIUM_FLAGS = (
    *("--headless=new", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    # These save processor time: no new process for each page, and no animation.
    *("--disable-site-isolation-trials", "--disable-features=BackForwardCache,RenderDocument"),
    *("--disable-smooth-scrolling", "--force-prefers-reduced-motion"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# This runs before the page's own scripts. Firefox has no log that a test could read.
_NOTE_PROBLEMS = """() => {
    window.problems = [];
    addEventListener("error", (event) => problems.push(event.message));
    addEventListener("unhandledrejection", (event) => problems.push(String(event.reason)));
    addEventListener("securitypolicyviolation", (event) => problems.push(`blocked ${event.blockedURI}`));
}"""
_SELECT_FIELD = """const field = document.getElementById(arguments[0]);
    field.closest("details")?.setAttribute("open", "");
    field.scrollIntoView({block: "center", behavior: "instant"});
    field.focus();
    field.select?.();
    return [field, field.matches("select")]"""


def _programs(*names):
    paths = [next(filter(None, map(shutil.which, choices.split("|"))), None) for choices in names]
    if not all(paths):
        pytest.skip(f"needs {' and '.join(names)}")
    return paths


def _chromium(downloads):
    options = webdriver.ChromeOptions()
    options.binary_location, driver = _programs("chromium", "chromedriver")
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    return webdriver.Chrome, options, webdriver.ChromeService(driver)


def _firefox(downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location, driver = _programs("firefox-esr|firefox", "geckodriver")
    options.add_argument("-headless")
    preferences = {"browser.download.folderList": 2, "browser.download.dir": str(downloads)}
    for name, value in (preferences | {"network.proxy.type": 0, "network.dns.disabled": True}).items():
        options.set_preference(name, value)
    return webdriver.Firefox, options, webdriver.FirefoxService(driver)


@contextlib.contextmanager
def open_browser(downloads):
    start, options, service = (_firefox if IS_FIREFOX else _chromium)(downloads)
    options.enable_bidi = True
    with start(options, service) as browser:
        browser.script.add_preload_script(function_declaration=_NOTE_PROBLEMS)
        set_viewport(browser)
        yield browser


def set_viewport(browser, width=1280, height=800):
    size = {"width": width, "height": height}
    browser.browsing_context.set_viewport(context=browser.current_window_handle, viewport=size)


@contextlib.contextmanager
def preloaded(browser, function):
    """Run a JavaScript function before the scripts of each page that is loaded inside this."""
    added = browser.script.add_preload_script(function_declaration=function)
    try:
        yield
    finally:
        browser.script.remove_preload_script(script=added["script"])


def soon(condition):
    return until(condition, 30, pause=0.05)  # each look at the page costs a round trip to the browser


class Page:
    def __init__(self, browser, url, is_open=True):
        """`is_open` is False for a page that asks for a key first."""
        self.browser, self._last_click = browser, (None, 0.0)
        browser.get(url)
        if is_open:
            self.wait_until_ready()

    def wait_until_ready(self):
        soon(lambda: self.all("#generate:enabled"))

    def reload(self):
        self.browser.refresh()
        self.wait_until_ready()

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return soon(lambda: self.all(selector))[0]

    def _reach(self, selector):
        script = """arguments[0].closest('details > :not(summary)')?.parentElement.setAttribute('open', '');
            arguments[0].scrollIntoView({block: 'center', behavior: 'instant'})"""
        self.run(script, element := self.one(selector))
        return element

    def click(self, selector):
        """Two calls are two clicks, never a double click."""
        clicked, when = self._last_click
        until(lambda: clicked != selector or time.monotonic() > when + _DOUBLE_CLICK_SECONDS)
        self._reach(selector).click()
        self._last_click = selector, time.monotonic()

    def double_click(self, selector, gap=0.15, from_right=None):
        element = self._reach(selector)
        offset = 0 if from_right is None else element.size["width"] // 2 - from_right
        actions = ActionChains(self.browser, duration=0).move_to_element_with_offset(element, offset, 0)
        actions.click().pause(gap).click().perform()
        self._last_click = selector, time.monotonic()

    def point_at(self, selector):
        ActionChains(self.browser, duration=0).move_to_element(self._reach(selector)).perform()

    def paint(self):
        """Paint a stroke in the left half of the picture to start from."""
        brush = ActionChains(self.browser, duration=0).move_to_element_with_offset(self._reach("#mask"), -100, 0)
        brush.click_and_hold().move_by_offset(30, 0).release().perform()

    def drop(self, file):
        script = """const data = new DataTransfer(), bytes = Uint8Array.from(atob(arguments[0]), (c) => c.charCodeAt());
            data.items.add(new File([bytes], "dropped.png", {type: "image/png"}));
            const event = new DragEvent("drop", {bubbles: true, cancelable: true});
            view.dispatchEvent(Object.defineProperty(event, "dataTransfer", {value: data}))"""
        self.run(script, base64.b64encode(file.read_bytes()).decode())

    def text(self, selector):
        return self.run("return document.querySelector(arguments[0]).textContent", selector)

    def fill(self, **values):
        for name, value in values.items():
            field, is_menu = self.run(_SELECT_FIELD, name.replace("_", "-"))
            if is_menu:
                Select(field).select_by_value(value)
            else:
                field.send_keys(str(value) or Keys.DELETE)
        self._last_click = None, 0.0

    def draw(self, count, **values):
        """Press Generate, and wait until the strip has this many pictures."""
        self.fill(**values)
        self.click("#generate")
        self.wait_for_pictures(count)

    def wait_for_pictures(self, count):
        script = "return [gallery.children.length, document.getElementById('status').textContent]"
        soon(lambda: self.run(script) == [count, "Done"])

    @property
    def status(self):
        return self.text("#status")

    def value(self, name):
        return self.run("return document.getElementById(arguments[0]).value", name)

    def is_on_screen(self, selector):
        """Wholly, and with nothing in front of its middle."""
        script = """const box = arguments[0].getBoundingClientRect();
            const front = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            const isInside = box.top >= 0 && box.bottom <= innerHeight && box.right <= innerWidth;
            return isInside && arguments[0].contains(front)"""
        return self.run(script, self.one(selector))

    def problems(self):
        """Return the uncaught exceptions, and the loads from other hosts that the browser has blocked."""
        return self.run("return window.problems ?? []")

    def hosts_asked(self):
        urls = self.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert not self.problems()
        return {url.netloc for url in map(urlsplit, urls) if url.scheme in ("http", "https")}
