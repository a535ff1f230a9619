"""Operate a review page in Chromium or Firefox, with real key presses, clicks and downloads."""

import os
import re
import shutil

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

# The program names of each browser, and the name of its WebDriver server.
BROWSER_PROGRAMS = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), "chromedriver"),
    "firefox": (("firefox", "firefox-esr"), "geckodriver"),
}
CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--force-device-scale-factor=0.5",  # Painting without a GPU takes most of the time. The layout is unchanged.
]
# It first waits for a frame, because Firefox scrolls to a focused field only then, which would move the element again.
SCROLL_SCRIPT = """const [element, resolve] = arguments;
requestAnimationFrame(() => resolve(element.closest("header") ? null : element.scrollIntoView({ block: "center" })));"""
WINDOW_SIZE = (1280, 900)
TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.02


def find_browser(name):
    """Return the paths of a browser and its driver, with None for one that is not on the PATH."""
    programs, driver_program = BROWSER_PROGRAMS[name]
    return next(filter(None, map(shutil.which, programs)), None), shutil.which(driver_program)


def start_browser(name, download_directory):
    """Start a headless browser with an empty profile."""
    browser_path, driver_path = find_browser(name)
    if name == "chromium":
        options = webdriver.ChromeOptions()
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not start as root.
        for flag in [*CHROMIUM_FLAGS, "--no-sandbox"] if is_root else CHROMIUM_FLAGS:
            options.add_argument(flag)
        preferences = {
            "download.default_directory": str(download_directory),
            "profile.default_content_setting_values.automatic_downloads": 1,
        }
        options.add_experimental_option("prefs", preferences)
        options.binary_location = browser_path
        driver = webdriver.Chrome(options, webdriver.ChromeService(driver_path))
    else:
        options = webdriver.FirefoxOptions()
        options.add_argument("-headless")
        options.set_preference("browser.download.folderList", 2)
        options.set_preference("browser.download.dir", str(download_directory))
        options.set_preference("browser.download.alwaysOpenPanel", False)
        options.binary_location = browser_path
        driver = webdriver.Firefox(options, webdriver.FirefoxService(driver_path))
    driver.set_window_size(*WINDOW_SIZE)
    return driver


class ReviewBrowser:
    """The actions of a user on the page in the current tab. A selector is in CSS."""

    def __init__(self, driver, download_directory):
        self.driver = driver
        self.download_directory = download_directory

    def open_page(self, html_path):
        self.driver.get(html_path.as_uri())
        self.wait_until_started()

    def reload_page(self):
        self.driver.refresh()
        self.wait_until_started()

    def wait_until_started(self):
        self.wait_until(lambda: any(self.get_texts("#progress")))
        self.run_script("window.errors = []; addEventListener('error', (event) => errors.push(event.message))")

    def wait_until(self, condition):
        return WebDriverWait(self.driver, TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS).until(lambda _: condition())

    def run_script(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def find_element(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent.trim())"
        return self.run_script(script, selector)

    def get_text(self, selector):
        return self.get_texts(selector)[0]

    def get_selected_name(self):
        (name,) = self.get_texts(".card[aria-selected=true] .name")
        return name

    def press_keys(self, *keys, modifier=None):
        actions = ActionChains(self.driver, duration=0)
        if modifier:
            actions.key_down(modifier).send_keys(*keys).key_up(modifier).perform()
        else:
            actions.send_keys(*keys).perform()

    def click(self, selector, modifier=None):
        element = self.wait_until(lambda: self.find_element(selector))
        self.driver.execute_async_script(SCROLL_SCRIPT, element)
        actions = ActionChains(self.driver, duration=0)
        if modifier:
            actions.key_down(modifier).click(element).key_up(modifier).perform()
        else:
            actions.click(element).perform()

    def click_card(self, section_index, position, part=".views", modifier=None):
        """Click a card in the first rows of a section."""
        self.run_script(f"document.querySelector('#section-{section_index}').scrollIntoView()")
        self.click(f"#gallery-{section_index}-{position} {part}", modifier)

    def replace_text(self, selector, text):
        self.run_script("arguments[0].focus(); arguments[0].select()", self.find_element(selector))
        self.press_keys(Keys.BACKSPACE, text)

    def add_classes(self, *names):
        self.press_keys("n", *(name + Keys.ENTER for name in names), Keys.ESCAPE)

    def get_class_keys(self):
        """Return the key of each class that has one."""
        script = """return [...document.querySelectorAll("#class-buttons kbd")]
            .map((key) => [key.parentNode.value, key.textContent])"""
        return dict(self.run_script(script))

    def save_manifest(self):
        """Download the manifest, and return the file that the page's command names."""
        self.click("#save-button")
        path = self.download_directory / re.search(r"Downloads/(\S+)", self.get_text("#next-command"))[1]
        self.wait_until(lambda: path.exists() and path.stat().st_size)
        # Another test may save a page of the same name within the same second.
        return path.rename(path.with_name(f"{len(list(self.download_directory.iterdir()))}-{path.name}"))
