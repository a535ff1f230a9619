"""An image that a review excludes is not trained on, wherever its file is, and whatever the classifier stores."""

import shutil

import pytest
from helpers.label_projects import FIRST_ROUND_PATHS, count_stored_labels, create_label_project
from helpers.review_pages import read_page_data
from PIL import Image

import twinview

MARKED_PATH = FIRST_ROUND_PATHS[0]


@pytest.fixture(scope="module")
def project_template(pretrained_run_directory, tmp_path_factory):
    return create_label_project(pretrained_run_directory, tmp_path_factory.mktemp("exclusion-template"))


@pytest.fixture
def project(project_template, tmp_path):
    return shutil.copytree(project_template, tmp_path / "project")


@pytest.fixture
def update_classifier(pretrained_run_directory, project):
    """A function that adds one label and the given rows, and returns the number of stored labels."""

    def update_classifier(*rows, **arguments):
        lines = ["path,label,review_status", "photos/dots/03.png,dots,", *rows]
        (project / "review.csv").write_text("\n".join(lines))
        twinview.finetune(pretrained_run_directory, project / "review.csv", project / "classifier", **arguments)
        return count_stored_labels(project / "classifier")

    return update_classifier


def test_update_excludes_an_image_that_was_reviewed_in_a_copy_of_its_directory(update_classifier, project, caplog):
    shutil.copytree(project / "photos", project / "copy" / "photos")
    assert update_classifier(f"copy/{MARKED_PATH},across,excluded", unlabeled=project / "photos") == 9
    assert "and 8 unlabeled images" in caplog.text  # Of 18 images, 9 are labeled and 1 is excluded.


def test_update_excludes_a_reencoded_image(update_classifier, project):
    Image.open(project / MARKED_PATH).save(project / "photos/across/new.bmp")
    (project / MARKED_PATH).unlink()
    assert update_classifier("photos/across/new.bmp,across,excluded") == 9


def test_update_keeps_the_label_of_the_original_of_an_excluded_copy(update_classifier, project):
    shutil.copy(project / MARKED_PATH, project / "copy.png")
    assert update_classifier("copy.png,,excluded", f"{MARKED_PATH},,") == 10


def test_cluster_page_of_a_classifier_keeps_its_exclusions(update_classifier, project):
    update_classifier(f"{MARKED_PATH},across,excluded")
    paths = sorted((project / "photos").glob("*/*"))
    twinview.cluster(project / "classifier", paths, project / "page.html", count=2)
    statuses = read_page_data(project / "page.html")["statuses"]
    assert statuses == ["excluded" if path == project / MARKED_PATH else "" for path in paths]
