import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers.encoders import create_encoder
from helpers.predictors import create_predictor
from helpers.synthetic_data import create_smooth_image, write_image
from PIL import ExifTags, Image

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.methods.anomaly_model import fit_anomaly_model
from twinview.models.config import AnomalyConfig

IMAGES = [create_smooth_image(seed) for seed in range(12)]


@pytest.fixture(scope="module")
def classifier():
    return create_predictor(images=IMAGES)


@pytest.mark.parametrize("task", ["single-label", "multi-label", "regression"])
def test_encoder_predict_matches_predict_on_the_file(tmp_path, monkeypatch, task):
    model = create_predictor(task, images=IMAGES)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = write_image(tmp_path / "rotated.jpg", IMAGES[0], exif=exif)
    expected = twinview.predict(model, path)
    content = path.read_bytes()
    pixels = np.rot90(np.asarray(Image.open(path)), -1)
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))
    for image in (content, Image.open(io.BytesIO(content)), pixels, pixels[None], [content]):
        result = model.predict(image)
        np.testing.assert_equal(result, {name: expected[name] for name in result})
    assert len(result) == (4 if task == "regression" else 3)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("has_anomaly_model", [False, True])
def test_encoder_predict_gives_each_thread_its_own_result(classifier, has_anomaly_model):
    if has_anomaly_model:
        encoder = fit_anomaly_model(create_encoder(anomaly=AnomalyConfig(32, 32)), load_dataset(IMAGES))
        classifier = encoder.clone_with_config(replace(encoder.spec, classes=["good", "defect"]))
    expected = [classifier.predict(image) for image in IMAGES]
    with ThreadPoolExecutor(6) as executor:
        np.testing.assert_equal(list(executor.map(classifier.predict, IMAGES * 4)), expected * 4)


@pytest.mark.parametrize(
    ("images", "message"),
    [([IMAGES[0], b"text"], "image 1 of `images`: not an image"), ("a.jpg", "For files, call"), ([], "is empty")],
)
def test_encoder_predict_rejects_unusable_images(classifier, images, message):
    with pytest.raises(TwinviewError, match=message):
        classifier.predict(images)


def test_encoder_predict_rejects_a_model_without_head():
    with pytest.raises(TwinviewError, match="is an encoder, not a classifier"):
        create_encoder().predict(IMAGES[0])
