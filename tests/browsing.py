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
    *("--headless=new", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=1280,1150"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium(downloads):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in _FLAGS:
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.get(url)
        until(lambda: self.all("#generate"), 60)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return until(lambda: self.all(selector), 60)[0]

    def click(self, selector):
        self.browser.execute_script("arguments[0].click()", self.one(selector))

    def text(self, selector):
        return self.one(selector).get_attribute("textContent")

    def fill(self, **values):
        for name, value in values.items():
            field = self.one(f"#{name} :is(input, textarea)")
            field.send_keys(Keys.CONTROL, "a")
            field.send_keys(str(value))

    @property
    def status(self):
        return self.one("#status :is(input, textarea)").get_attribute("value")

    def hosts_asked(self):
        """Requests that the browser blocked count too."""
        events = (json.loads(entry["message"])["message"] for entry in self.browser.get_log("performance"))
        urls = [urlsplit(e["params"]["request"]["url"]) for e in events if e["method"] == "Network.requestWillBeSent"]
        return {url.netloc for url in urls if url.scheme in ("http", "https")}
