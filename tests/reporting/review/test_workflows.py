"""The page of each command, from opening it in a browser to `finetune` reading the manifest that it saves."""

import shutil
from pathlib import Path

import pytest
from helpers.csv_records import read_csv_records
from helpers.defects import write_parts
from helpers.review_pages import list_image_names, read_page_data
from helpers.synthetic_data import write_class_directories
from helpers.tag_and_value_data import write_task_manifest
from helpers.task_models import LABEL_KEYS, create_task_project
from selenium.webdriver import Keys

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.factory import load_dataset
from twinview.data.label_format import NO_TAGS
from twinview.data.targets import parse_targets

KEYS_BY_CLASS = {"down": "1", "unused": "2", "dots": "3", "across": "4"}  # This is not the alphabetical order.


def read_training_labels(run_directory):
    """Return the label of each image that a run was trained on, by the last two parts of its path."""
    run = RunDirectory(run_directory)
    classifier = twinview.load(run_directory)
    table = classifier.provenance.training_data.labels
    label_by_hash = dict(zip(table.hashes.tolist(), table.get_labels(classifier.classes), strict=True))
    return {
        "/".join(Path(path).parts[-2:]): label_by_hash[content_hash]
        for path, content_hash in zip(run.read_image_paths(), run.read_manifest().hash_array.tolist(), strict=True)
    }


def find_record(manifest_path, name):
    (record,) = (record for record in read_csv_records(manifest_path) if record["path"].endswith(name))
    return record


def test_pick_pages_carry_labels_keys_and_exclusions_across_rounds(
    browser, pick_page_path, pretrained_run_directory, photo_directory, tmp_path, caplog
):
    names = list_image_names(read_page_data(pick_page_path), 0)
    expected_labels = {name: name.split("/")[0] for name in names[2:]}
    browser.open_page(pick_page_path)
    browser.add_classes(*KEYS_BY_CLASS)
    browser.press_keys("x", "s", *(KEYS_BY_CLASS[label] for label in expected_labels.values()))
    classifier = twinview.finetune(pretrained_run_directory, browser.save_manifest(), tmp_path / "run")
    browser.run_script("localStorage.clear()")
    assert read_training_labels(tmp_path / "run") == expected_labels
    assert "38 labels of 3 classes, and 6 unlabeled images" in caplog.text  # Of the other 7, one is excluded.

    twinview.pick(classifier, photo_directory, tmp_path / "second.html", count=5)
    page_data = read_page_data(tmp_path / "second.html")
    assert [list_image_names(page_data, index) for index in (2, 3)] == [[names[1]], [names[0]]]
    browser.open_page(tmp_path / "second.html")
    assert browser.get_class_keys() == KEYS_BY_CLASS
    corrected_name, excluded_name, cleared_name, *_ = list_image_names(page_data, 1)
    browser.add_classes("dots/down")
    browser.click_card(1, 0)
    browser.press_keys("5", "x", Keys.DELETE)
    assert browser.get_text("#gallery-1-0 .label") == "dots/down · was across"
    twinview.finetune(pretrained_run_directory, browser.save_manifest(), tmp_path / "run")
    del expected_labels[excluded_name], expected_labels[cleared_name]
    assert read_training_labels(tmp_path / "run") == expected_labels | {corrected_name: "dots/down"}


def test_pick_page_saves_tags(browser, pretrained_run_directory, photo_directory, tmp_path):
    (tmp_path / "tags.txt").write_text("rust\nleaf miner\n")
    options = {"count": 5, "task": "multi-label", "classes": tmp_path / "tags.txt"}
    twinview.pick(pretrained_run_directory, photo_directory, tmp_path / "page.html", **options)
    browser.open_page(tmp_path / "page.html")
    browser.press_keys("12", Keys.ENTER, "2", Keys.ENTER, "o", "11")
    browser.add_classes("10", "9")
    assert "absent from 3 labeled images" in browser.get_text("#message")
    browser.press_keys("34")
    assert browser.get_text("#gallery-0-3 .label") == "9, 10"
    labels = parse_targets(load_dataset(browser.save_manifest())).dataset.labels
    rows = [item["row"] for item in read_page_data(tmp_path / "page.html")["sections"][0]["items"]]
    assert [labels[row] for row in rows] == ["leaf miner;rust", "leaf miner", NO_TAGS, "9;10", None]


def test_pick_page_saves_numbers(browser, pretrained_run_directory, photo_directory, tmp_path):
    twinview.pick(pretrained_run_directory, photo_directory, tmp_path / "page.html", count=5, task="regression")
    browser.open_page(tmp_path / "page.html")
    browser.press_keys("0", Keys.ENTER, "-1", Keys.ENTER, "12.50", Keys.ENTER, "1,5", Keys.ENTER)
    assert "not a number" in browser.get_text("#message")
    browser.press_keys(Keys.ESCAPE, "7", Keys.ENTER)
    targets = parse_targets(load_dataset(browser.save_manifest()))
    assert targets.task == "regression"
    assert sorted(targets.values[targets.is_labeled]) == [-1, 0, 7, 12.5]


@pytest.fixture(scope="session")
def cluster_page_path(pretrained_run_directory, labeled_directory, tmp_path_factory):
    """Two clusters of 90 images. Those in test/ and in train/dots/ have labels, and all have groups."""
    directory = tmp_path_factory.mktemp("cluster")
    rows = []
    for path in sorted(labeled_directory.glob("*/*/*")):
        split, name = path.parts[-3:-1]
        rows.append(f"{path},{name if split == 'test' or name == 'dots' else ''},{split},{split}-{path.stem}\n")
    (directory / "data.csv").write_text("path,label,split,group\n" + "".join(rows))
    twinview.cluster(pretrained_run_directory, directory / "data.csv", directory / "page.html", count=2)
    return directory / "page.html"


def test_cluster_page_labels_the_image_that_is_clicked_on_the_map(browser, cluster_page_path):
    browser.open_page(cluster_page_path)
    browser.add_classes("clicked")
    selector = '#map [data-section-index="1"][data-position="7"]'
    name = browser.find_element(selector).get_attribute("title")
    browser.click(selector)
    browser.press_keys(browser.get_class_keys()["clicked"])
    records = read_csv_records(browser.save_manifest())
    assert [record["path"].endswith(name) for record in records if record["label"] == "clicked"] == [True]


def test_cluster_page_shows_every_image_of_a_cluster(browser, cluster_page_path):
    browser.open_page(cluster_page_path)
    names = list_image_names(read_page_data(cluster_page_path), 0)
    assert len(names) == int(browser.get_text("#section-0 small")) >= 45
    browser.press_keys(Keys.DOWN * 4)
    assert browser.get_selected_name() in names[16:-1]
    browser.press_keys(Keys.END)
    assert browser.get_selected_name() == names[-1]


def test_cluster_page_keeps_splits_groups_and_labels(browser, cluster_page_path, pretrained_run_directory, tmp_path):
    browser.open_page(cluster_page_path)
    for index, name in enumerate(["mistyped", "two"]):
        browser.replace_text(
            f'.cluster-form[data-section-index="{index}"] input', name
        )  # Leaving a field applies its name.
    browser.replace_text(".cluster-name", "one" + Keys.ENTER)
    manifest_path = browser.save_manifest()
    original = load_dataset(cluster_page_path.with_name("data.csv"))
    saved = load_dataset(manifest_path)
    assert (saved.paths, saved.splits, saved.groups) == (original.paths, original.splits, original.groups)
    assert [None if label in ("one", "two") else label for label in saved.labels] == original.labels
    assert len(saved.inferred_label_paths) == 40
    twinview.finetune(pretrained_run_directory, manifest_path, tmp_path / "run")
    assert {Path(path).parts[-3] for path in RunDirectory(tmp_path / "run").read_image_paths()} == {"train"}

    browser.click(".cluster-form [type=checkbox]")
    browser.click(".cluster-form button")
    labels = load_dataset(browser.save_manifest()).labels
    rows = [item["row"] for item in read_page_data(cluster_page_path)["sections"][0]["items"]]
    assert {labels[row] for row in rows if original.splits[row] == "train"} == {"one"}
    assert labels[:30] == original.labels[:30]  # These are the test images.


@pytest.fixture(scope="session")
def flawed_directory(tmp_path_factory):
    """Class directories with a dots image in across/, and a copy of another image in down/."""
    directory = write_class_directories(tmp_path_factory.mktemp("flawed") / "data", 12, seed=5)
    (directory / "dots/03.png").rename(directory / "across/mislabeled.png")
    shutil.copy(directory / "down/02.png", directory / "down/copy.png")
    return directory


def test_audit_page_corrects_a_label_and_excludes_a_copy(browser, pretrained_run_directory, flawed_directory, tmp_path):
    twinview.audit(pretrained_run_directory, flawed_directory, tmp_path / "audit.html")
    browser.open_page(tmp_path / "audit.html")
    browser.click_card(1, list_image_names(read_page_data(tmp_path / "audit.html"), 1).index("across/mislabeled.png"))
    browser.press_keys("a")
    browser.click_card(3, 0, part=".suggestion")
    assert browser.get_texts("#gallery-3 .name") == ["down/copy.png", "down/02.png"]
    twinview.finetune(pretrained_run_directory, browser.save_manifest(), tmp_path / "run")
    expected_labels = {
        f"{path.parent.name}/{path.name}": path.parent.name for path in flawed_directory.glob("*/??.png")
    }
    assert read_training_labels(tmp_path / "run") == expected_labels | {"across/mislabeled.png": "dots"}


@pytest.fixture(scope="session")
def evaluation_page_path(pretrained_run_directory, labeled_directory, flawed_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    classifier = twinview.finetune(pretrained_run_directory, labeled_directory / "train", directory / "run")
    shutil.copytree(flawed_directory, directory / "data")
    write_class_directories(directory / "other", 1, seed=6)
    (directory / "other/dots").rename(directory / "data/unknown")
    twinview.evaluate(classifier, directory / "data", out=directory / "page.html")
    return directory / "page.html"


def test_evaluation_page_states_unknown_classes_and_corrects_a_label(browser, evaluation_page_path):
    browser.open_page(evaluation_page_path)
    assert "cannot predict 1 class" in " ".join(browser.get_texts(".warnings li"))
    assert browser.get_texts(".summary h3") == ["Per-class metrics", "Confusion matrix"]
    position = list_image_names(read_page_data(evaluation_page_path), 0).index("across/mislabeled.png")
    browser.click_card(0, position, part=".suggestion")
    manifest_path = browser.save_manifest()
    assert find_record(manifest_path, "mislabeled.png")["label"] == "dots"
    assert len(load_dataset(manifest_path)) == 38


@pytest.mark.parametrize(("task", "wrong_label"), [("multi-label", "unknown"), ("regression", 900)])
def test_evaluation_page_accepts_predicted_tags_and_values(
    browser, pretrained_run_directory, tmp_path, task, wrong_label
):
    project = create_task_project(task, pretrained_run_directory)
    key = LABEL_KEYS[task]
    rows = [*project.test_rows[:3], project.test_rows[3] | {key: wrong_label}, *project.test_rows[4:12]]
    manifest_path = write_task_manifest(tmp_path / "test.csv", rows, key)
    result = twinview.evaluate(project.model_directory, manifest_path, out=tmp_path / "page.html")
    browser.open_page(tmp_path / "page.html")
    browser.click_card(0, 0, part=".suggestion")
    expected = parse_targets(load_dataset(manifest_path), task).dataset
    expected.labels[expected.paths.index(result["mistakes"][0]["path"])] = result["mistakes"][0]["predicted"]
    assert parse_targets(load_dataset(browser.save_manifest())).dataset.labels == expected.labels


def test_anomaly_page_labels_images_beside_their_heat_maps(browser, anomaly_model, tmp_path):
    write_parts(tmp_path / "parts", good_count=3, defect_count=2, seed=1)
    twinview.anomalies(anomaly_model, tmp_path / "parts", tmp_path / "page.html")
    browser.open_page(tmp_path / "page.html")
    browser.add_classes("defect")
    browser.click_card(0, 0)
    assert len(browser.get_texts("#gallery-0-0 img")) == 2
    browser.press_keys("11")
    dataset = load_dataset(browser.save_manifest())
    assert dataset.labels == ["defect" if "defect_" in Path(path).name else None for path in dataset.paths]
