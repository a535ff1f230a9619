"""The scikit-learn estimators."""

import pickle
import warnings
from contextlib import suppress
from unittest import SkipTest

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers.encoders import create_encoder
from helpers.synthetic_data import CLASS_NAMES, create_pattern_image
from helpers.videos import write_video
from PIL import Image
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator
from sklearn.utils.validation import check_array

import twinview
from twinview import estimators
from twinview.errors import TwinviewError
from twinview.estimators import ImageClassifier, ImageEmbedder


@pytest.fixture(scope="module")
def encoder():
    return create_encoder(image_size=16)


@pytest.fixture(scope="module")
def paths(labeled_directory):
    return sorted(map(str, labeled_directory.glob("test/*/*.png")))


@pytest.fixture(scope="module")
def labels():
    return np.repeat(sorted(CLASS_NAMES), 10)


def create_images(seed, per_class=6):
    rng = np.random.default_rng(seed)
    return np.stack([create_pattern_image(name, rng) for name in CLASS_NAMES for _ in range(per_class)])


INPUT_FORMS = {
    "paths": list,
    "string array": np.array,
    "PIL images": lambda paths: [Image.open(path).copy() for path in paths],
    "pixel array": lambda paths: np.stack([np.asarray(Image.open(path)) for path in paths]),
    "Series": lambda paths: pd.Series(paths, index=range(len(paths), 0, -1)),
    "DataFrame": lambda paths: pd.DataFrame({"photo": paths}),
    "DataFrame of arrays": lambda paths: pd.DataFrame({"photo": [np.asarray(Image.open(path)) for path in paths]}),
    "Polars DataFrame": lambda paths: pl.DataFrame({"photo": paths}),
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_embedder_matches_encoder_for_each_input_form(form, encoder, paths):
    repeated_paths = [*paths[::10], paths[0]]
    actual = ImageEmbedder(encoder).fit_transform(INPUT_FORMS[form](repeated_paths))
    np.testing.assert_allclose(actual, encoder.embed(repeated_paths), atol=1e-4)


def test_embedder_works_in_column_transformer(encoder, paths):
    frame = pd.DataFrame({"photo": paths, "weight": 1.0}, index=range(100, 130))
    transformer = make_column_transformer((ImageEmbedder(encoder), "photo"), remainder="passthrough")
    output = transformer.set_output(transform="pandas").fit_transform(frame)
    assert output.shape == (30, encoder.embedding_dim + 1)
    assert output.index.equals(frame.index)


def test_grid_search_embeds_each_image_once(encoder, embedded_image_counts):
    images = create_images(seed=28)
    pipeline = make_pipeline(ImageEmbedder(encoder), StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, {"logisticregression__alpha": [0.1, 1]}, cv=2, error_score="raise")
    search.fit(images, np.repeat(CLASS_NAMES, 6))
    assert sum(embedded_image_counts) == len(images)


def test_classifier_matches_finetune(pretrained_run_directory, labeled_directory, paths, labels, tmp_path):
    unlabeled_paths = sorted(map(str, labeled_directory.glob("train/*/*.png")))
    manifest = pd.DataFrame({"path": paths[::3], "label": labels[::3]})
    model = twinview.finetune(pretrained_run_directory, manifest, tmp_path / "run", unlabeled=unlabeled_paths)
    expected = twinview.predict(model, paths)["probabilities"]

    classifier = ImageClassifier(pretrained_run_directory)
    classifier.fit([*paths[::3], *unlabeled_paths], [*labels[::3], *[-1] * len(unlabeled_paths)])
    assert classifier.classes_.tolist() == model.classes
    np.testing.assert_allclose(classifier.predict_proba(paths), expected, atol=1e-3)
    # The unlabeled rows must matter, or the comparison would not test them.
    assert np.abs(clone(classifier).fit(paths[::3], labels[::3]).predict_proba(paths) - expected).max() > 0.01


@pytest.mark.parametrize(
    ("classes", "marker"),
    [([0, 5], -1), ([0.0, 5.0], np.nan), (["a", "b"], "-1"), (["a", "b"], None), (["a", "b"], pd.NA)],
)
def test_classifier_ignores_unlabeled_rows_in_classes_and_score(classes, marker, encoder, paths):
    y = [classes[0], classes[0], classes[1], classes[1], marker]
    images = [*paths[:2], *paths[10:12], paths[20]]
    classifier = ImageClassifier(encoder).fit(images, y)
    assert classifier.classes_.tolist() == classes
    assert classifier.score(images, y) == 1


def test_classifier_folds_see_only_their_training_rows(encoder, paths, labels):
    """Changing the labels of a test fold changes none of its predictions."""
    train_indices, test_indices = next(StratifiedKFold(2).split(paths, labels))
    folds = [(train_indices, test_indices), (test_indices, train_indices)]
    shuffled_labels = labels.copy()
    shuffled_labels[test_indices] = np.roll(labels[test_indices], 3)
    first, second = (
        cross_val_predict(ImageClassifier(encoder), paths, y, cv=folds, method="predict_proba")
        for y in (labels, shuffled_labels)
    )
    np.testing.assert_array_equal(first[test_indices], second[test_indices])
    assert not np.allclose(first[train_indices], second[train_indices])


def test_classifier_scores_above_chance_in_cross_validation(pretrained_run_directory, paths, labels):
    assert cross_val_score(ImageClassifier(pretrained_run_directory), pd.Series(paths), labels, cv=2).mean() > 0.7


def test_classifier_warns_if_model_was_trained_on_its_labels(encoder, paths, labels, tmp_path, caplog):
    tuned = twinview.finetune(encoder, pd.DataFrame({"path": paths, "label": labels}), tmp_path / "run", steps=1)
    ImageClassifier(tuned).fit(paths, labels)
    assert "trained on the labels of 30 images in X" in caplog.text


def test_pickled_classifier_needs_no_model_file(pretrained_run_directory, paths, labels, tmp_path):
    model_path = tmp_path / "link"
    model_path.symlink_to(pretrained_run_directory)
    classifier = ImageClassifier(model_path).fit(paths, labels)
    content = pickle.dumps(classifier)
    model_path.unlink()
    np.testing.assert_array_equal(pickle.loads(content).predict_proba(paths), classifier.predict_proba(paths))


def test_estimator_rejects_unreadable_row(encoder, paths, tmp_path):
    with pytest.raises(TwinviewError, match=r"missing\.png of X.*Remove its row"):
        ImageEmbedder(encoder).fit_transform([*paths[:3], tmp_path / "missing.png"])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("photos", "got str"),
        (np.zeros((5, 64)), "reshape"),
        (pd.DataFrame({"a": [1], "b": [2]}), "Select"),
        ([], "no rows"),
    ],
)
def test_estimator_rejects_input_without_one_image_per_row(X, message, encoder):
    with pytest.raises(TwinviewError, match=message):
        ImageEmbedder(encoder).fit(X)


def test_classifier_explains_labels_of_minus_one_and_one(encoder, paths):
    with pytest.raises(TwinviewError, match=r"1 class\. The label -1 marks"):
        ImageClassifier(encoder).fit(paths[:4], [-1, -1, 1, 1])


class TabularInput:
    """Draws each row of numbers as an image, since scikit-learn's checks pass only tables."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags = type(tags.input_tags)()
        return tags

    def _list_images(self, X):
        pixels = (128 + 127 * np.tanh(check_array(X) / 4)).astype(np.uint8)
        return super()._list_images(np.stack([np.resize(row, (8, 8, 3)) for row in pixels]))


class TabularEmbedder(TabularInput, ImageEmbedder):
    pass


class TabularClassifier(TabularInput, ImageClassifier):
    pass


# scikit-learn's checks that do not apply to images, with the reason. The manual lists them too.
INAPPLICABLE_CHECKS = {
    "check_n_features_in": "An image has no fixed number of features.",
    "check_n_features_in_after_fitting": "An image has no fixed number of features.",
    "check_classifiers_train": "It requires an error for another number of features.",
    "check_transformer_general": "It requires an error for another number of features.",
    "check_classifiers_classes": "It uses -1 as a class.",
}


@pytest.mark.parametrize("estimator_class", [TabularEmbedder, TabularClassifier])
def test_estimator_passes_scikit_learn_checks(estimator_class, pretrained_run_directory, monkeypatch):
    # Similar rows give images that are almost duplicates, and comparing those would take most of the time.
    monkeypatch.setattr(estimators, "find_duplicate_ids", lambda dataset: np.arange(len(dataset)))
    estimator = estimator_class(pretrained_run_directory, image_size=8)
    passed_count = 0
    with warnings.catch_warnings(action="ignore"):
        for instance, check in estimator_checks_generator(
            estimator, expected_failed_checks=INAPPLICABLE_CHECKS, mark="skip"
        ):
            with suppress(SkipTest):
                check(instance)
                passed_count += 1
    assert passed_count > 35


def test_embedder_rejects_row_with_many_frames(encoder, tmp_path):
    rows = [write_video(tmp_path / "clip.mp4", range(20))]
    with pytest.raises(TwinviewError, match="lists a video"):
        ImageEmbedder(encoder).fit_transform(rows)
