"""Labeling, class editing, storage and saving, which are the same on the page of every command."""

import html

import numpy as np
import pytest
from helpers.encoders import create_encoder
from helpers.review_pages import list_image_names, read_page_data
from selenium.webdriver import Keys

from twinview.curation.review_manifest import ReviewManifest
from twinview.data.factory import load_dataset
from twinview.reporting.review.model import Item, ReviewPage, Section, Summary
from twinview.reporting.review.writer import write_review_page
from twinview.utils.output_file import OutputFile

# A spreadsheet, an HTML parser, an ASCII encoder and the reader's search for tags would each mishandle one of these.
UNUSUAL_NAMES = ['=1+1,"a"', "</script><img src=x>", "Punkte ü", "a", "b", "a/b", "-2", "'@x"]
REFUSED_NAMES = ["n/a", "?", "Unlabeled", "no_label", "-1", "cat;dog", "cat?", '["cat"]']
LARGE_IMAGE_COUNT = 10_000


@pytest.fixture
def page(browser, pick_page_path):
    browser.open_page(pick_page_path)
    return browser


@pytest.fixture
def save_labels(page, pick_page_path):
    """A function that saves the manifest, and returns the labels that are read from it, in page order."""
    rows = [item["row"] for item in read_page_data(pick_page_path)["sections"][0]["items"]]

    def save_and_read_labels():
        labels = load_dataset(page.save_manifest()).labels
        return [labels[row] for row in rows]

    return save_and_read_labels


@pytest.fixture(scope="session")
def large_page_path(tmp_path_factory):
    model = create_encoder()
    dataset = load_dataset(np.random.default_rng(0).integers(0, 256, (LARGE_IMAGE_COUNT, 4, 4, 3), np.uint8))
    section = Section("All", "", [Item(row) for row in range(LARGE_IMAGE_COUNT)])
    html_path = tmp_path_factory.mktemp("large") / "page.html"
    page = ReviewPage("Large", ReviewManifest.from_dataset(dataset, model), Summary([]), [section])
    write_review_page(OutputFile(html_path), page, model)
    return html_path


def test_page_continues_at_the_first_unlabeled_image_after_a_reload(page, save_labels):
    page.add_classes("cat", "dog")
    page.press_keys("1" * 20)
    page.reload_page()
    page.press_keys("2")
    assert save_labels() == ["cat"] * 20 + ["dog"] + [None] * 19


def test_page_assigns_a_class_by_keypad_only_with_num_lock(page, save_labels):
    page.add_classes("cat", "dog", "owl")
    script = "document.activeElement.dispatchEvent(new KeyboardEvent('keydown', { ...arguments[0], bubbles: true }))"
    page.run_script(script, {"code": "Numpad3", "key": "PageDown"})  # WebDriver cannot switch Num Lock off.
    page.press_keys(Keys.NUMPAD2)
    assert save_labels()[:2] == ["dog", None]


def test_page_ignores_keys_for_images_that_are_off_screen(page, save_labels):
    page.add_classes("cat")
    page.press_keys(Keys.END)
    for key in "1xs":
        page.run_script("scrollTo(0, 0)")
        page.press_keys(key)
        assert page.get_text("#progress") == "0 of 40 labeled"
        assert "off screen" in page.get_text("#message")

    page.press_keys(Keys.HOME)
    page.press_keys(*[Keys.DOWN] * 8, modifier=Keys.SHIFT)
    page.press_keys("1")
    labels = save_labels()
    assert labels[0] is None
    assert labels[-1] == "cat"


def test_page_selects_clears_and_undoes(page, save_labels):
    page.add_classes("cat", "dog")
    page.click_card(0, 1)
    page.click_card(0, 3, modifier=Keys.SHIFT)
    page.click_card(0, 5, modifier=Keys.CONTROL)
    page.click("#class-buttons button")
    page.press_keys("a", modifier=Keys.CONTROL)
    page.press_keys("2", "z")
    page.click_card(0, 2)
    page.press_keys(Keys.DELETE)
    page.reload_page()
    assert save_labels() == [None, "cat", None, "cat", None, "cat"] + [None] * 34


def test_page_keeps_the_work_of_two_tabs(page, pick_page_path, save_labels):
    first_tab = page.driver.current_window_handle
    page.add_classes("cat")
    page.driver.switch_to.new_window("tab")
    second_tab = page.driver.current_window_handle
    page.open_page(pick_page_path)
    page.add_classes("dog")
    page.press_keys(Keys.RIGHT, Keys.RIGHT, "2")
    page.driver.switch_to.window(first_tab)
    page.press_keys("1", "1", "z")
    page.driver.switch_to.window(second_tab)
    page.wait_until(lambda: page.get_texts("#class-buttons small") == ["1", "1"])
    page.driver.close()
    page.driver.switch_to.window(first_tab)
    assert save_labels() == ["cat", None, "dog"] + [None] * 37


def test_page_adds_three_classes_typed_in_a_row(page):
    page.press_keys("n", "glass", Keys.ENTER, "plastics", Keys.ENTER, "boxes 1", Keys.ENTER)
    assert page.get_class_keys() == {"glass": "1", "plastics": "2", "boxes 1": "3"}
    assert page.get_text("#progress") == "0 of 40 labeled"


def test_page_renames_merges_and_deletes_classes_without_moving_other_keys(page, save_labels):
    page.add_classes("cta", "dgo", "x", "dog")
    page.press_keys("1234", "e")
    page.replace_text("#class-dialog li:nth-child(1) input", "cat" + Keys.ENTER)
    page.replace_text("#class-dialog li:nth-child(2) input", "DOG")
    assert page.get_texts("#class-dialog .rename")[1] == "Merge 1 label into dog"
    page.press_keys(Keys.ENTER)
    page.click("#class-dialog li:nth-child(2) .delete")
    page.press_keys(Keys.ESCAPE)
    assert page.get_class_keys() == {"cat": "1", "dog": "4"}
    assert save_labels()[:4] == ["cat", "dog", None, "dog"]


def test_page_refuses_names_that_the_reader_would_not_read_as_classes(page):
    page.add_classes("Cat", "1")
    page.press_keys("n")
    for name in [*REFUSED_NAMES, "CAT", "1.0"]:
        page.press_keys(name, Keys.ENTER)
        assert page.get_text("#message.error")
    assert page.get_class_keys() == {"Cat": "1", "1": "2"}


def test_page_saves_unusual_names_so_that_they_read_back_unchanged(page, photo_directory):
    page.add_classes(*UNUSUAL_NAMES)
    page.press_keys("12345678")
    manifest_path = page.save_manifest()
    dataset = load_dataset(manifest_path)
    assert dataset.classes == sorted(UNUSUAL_NAMES)
    assert list(dataset.class_order) == UNUSUAL_NAMES
    assert dataset.picked_from == photo_directory
    assert "\"'=1+1" in manifest_path.read_text("utf-8")


def test_page_labels_with_a_class_past_the_tenth_by_typing(page, save_labels):
    page.add_classes(*"abcdefghij", "glasses", "glass")
    page.press_keys("0", "t", "glass", Keys.ENTER, "sse", Keys.ENTER, "zebra", Keys.ENTER)
    assert save_labels()[:4] == ["j", "glass", "glasses", None]


def test_page_names_the_current_file_after_each_save(page):
    page.add_classes("cat")
    first_path = page.save_manifest()
    page.press_keys("1")
    assert "lacks your latest changes" in page.get_text("#save-summary")
    second_path = page.save_manifest()
    assert first_path.name.partition("-")[2] < second_path.name.partition("-")[2]
    assert load_dataset(second_path).classes == ["cat"]


def test_page_works_in_a_sandboxed_frame_without_storage(browser, pick_page_path, tmp_path):
    source = html.escape(pick_page_path.read_text("utf-8"))
    frame = (
        f'<meta charset="utf-8"><iframe sandbox="allow-scripts" width="1200" height="700" srcdoc="{source}"></iframe>'
    )
    (tmp_path / "notebook.html").write_text(frame, "utf-8")
    browser.driver.get((tmp_path / "notebook.html").as_uri())
    browser.driver.switch_to.frame(0)
    browser.wait_until_started()
    assert browser.find_element("#storage-warning").is_displayed()
    browser.click_card(0, 0)
    browser.add_classes("cat")
    browser.press_keys("11")
    browser.click("#save-button")
    browser.click("#text-button")
    assert browser.find_element("#text-dialog textarea").get_property("value").count(',"cat",') == 2


def test_page_enlarges_and_labels_the_selected_image(page, pick_page_path):
    names = list_image_names(read_page_data(pick_page_path), 0)
    assert not page.find_element("#storage-warning").is_displayed()
    page.add_classes("cat")
    page.press_keys(Keys.RIGHT, Keys.SPACE, "1")
    assert page.get_text("#viewer .description") == f"3 of 40 · {names[2]}"
    page.wait_until(lambda: page.find_element("#viewer img").get_attribute("src").startswith("file:"))
    page.press_keys(Keys.ESCAPE)
    assert not page.find_element("#viewer").is_displayed()
    assert page.get_text("#gallery-0-1 .label") == "cat"


def test_page_lists_skipped_files_as_text(page):
    assert page.get_text("#skipped li").startswith("dots/<b>broken.png: ")
    assert page.get_texts("svg, b, i") == []


def test_page_renders_only_the_visible_part_of_many_images(browser, large_page_path):
    browser.open_page(large_page_path)
    browser.add_classes("cat")
    browser.press_keys(Keys.END, "1")
    assert browser.get_selected_name() == str(LARGE_IMAGE_COUNT - 1)
    assert browser.get_text(".card[aria-selected=true] .label") == "cat"
    assert len(browser.get_texts(".card")) < 100
