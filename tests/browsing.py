"""Headless Chromium that can reach 127.0.0.1 and nothing else."""

import contextlib
import json
import shutil
from urllib.parse import urlsplit

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

from tests.serving import until

_FLAGS = (
    *("--headless=new", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=1280,900"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium(downloads, phone=False):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in _FLAGS:
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    if phone:
        options.add_experimental_option("mobileEmulation", {"deviceMetrics": {"width": 390, "height": 780}})
    options.set_capability("goog:loggingPrefs", {"performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.get(url)
        self.wait_until_ready()

    def wait_until_ready(self):
        until(lambda: self.all("#generate:enabled"), 60)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return until(lambda: self.all(selector), 60)[0]

    def click(self, selector):
        element = self.one(selector)
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center', behavior: 'instant'})", element)
        element.click()

    def text(self, selector):
        return self.one(selector).get_attribute("textContent")

    def fill(self, **values):
        for name, value in values.items():
            field = self.one(f"#{name.replace('_', '-')}")
            self.browser.execute_script("arguments[0].closest('details')?.setAttribute('open', '')", field)
            field.send_keys(Keys.CONTROL, "a")
            field.send_keys(Keys.DELETE, str(value))

    @property
    def status(self):
        return self.text("#status")

    def value(self, name):
        return self.one(f"#{name}").get_attribute("value")

    def is_on_screen(self, selector):
        """Wholly, and with nothing in front of its middle."""
        script = """const box = arguments[0].getBoundingClientRect();
            const front = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            const isInside = box.top >= 0 && box.bottom <= innerHeight && box.right <= innerWidth;
            return isInside && arguments[0].contains(front)"""
        return self.browser.execute_script(script, self.one(selector))

    def hosts_asked(self):
        """Requests that the browser blocked count too."""
        events = (json.loads(entry["message"])["message"] for entry in self.browser.get_log("performance"))
        urls = [urlsplit(e["params"]["request"]["url"]) for e in events if e["method"] == "Network.requestWillBeSent"]
        return {url.netloc for url in urls if url.scheme in ("http", "https")}
