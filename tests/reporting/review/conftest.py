import os

import pytest
from helpers.defects import adapt_with_detector, write_parts
from helpers.review_browser import BROWSER_PROGRAMS, ReviewBrowser, find_browser, start_browser
from helpers.synthetic_data import write_class_directories

import twinview


@pytest.fixture(scope="session", params=BROWSER_PROGRAMS)
def running_browser(request, tmp_path_factory):
    if not all(find_browser(request.param)):
        reason = f"needs {request.param} and {BROWSER_PROGRAMS[request.param][1]} on the PATH"
        (pytest.fail if os.environ.get("TWINVIEW_TEST_ALL") else pytest.skip)(reason)
    download_directory = tmp_path_factory.mktemp("downloads")
    with start_browser(request.param, download_directory) as driver:
        yield ReviewBrowser(driver, download_directory)


@pytest.fixture
def browser(running_browser):
    """A browser whose page must raise no error. The page's stored progress is deleted afterward."""
    yield running_browser
    errors = running_browser.run_script("try { localStorage.clear() } catch {} return window.errors")
    running_browser.driver.switch_to.default_content()
    assert not errors


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    """45 images, whose names an HTML parser and a CSV reader would each mishandle, and an unreadable file."""
    directory = write_class_directories(tmp_path_factory.mktemp("review") / "<i>photos", 15, seed=2)
    for path in list(directory.glob("*/*")):
        path.rename(path.with_name(f'"><svg onload=alert(2)>,{path.name}'))
    (directory / "dots" / "<b>broken.png").write_bytes(b"not an image")
    return directory


@pytest.fixture(scope="session")
def pick_page_path(pretrained_run_directory, photo_directory):
    """The page of a first round of 40 images."""
    html_path = photo_directory.parent / "first round.html"
    twinview.pick(pretrained_run_directory, photo_directory, html_path, count=40)
    return html_path


@pytest.fixture(scope="session")
def anomaly_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("anomaly-model")
    write_parts(directory / "parts", good_count=22, defect_count=2)
    return adapt_with_detector(directory / "parts", directory)
