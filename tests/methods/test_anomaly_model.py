import numpy as np
import pytest
from helpers.defects import create_part
from helpers.encoders import create_encoder

from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.feature_cache import extract_features, stream_anomaly_maps
from twinview.methods import anomaly_model
from twinview.methods.anomaly_model import fit_anomaly_model
from twinview.models.embedding import decode_dataset, embed_dataset


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))


def create_parts(seeds, defect=None):
    return load_dataset([create_part(seed, defect)[0] for seed in seeds])


@pytest.mark.parametrize("backbone_name", ["test_vit", "test_resnet"])
def test_fit_anomaly_model_separates_new_defects_with_reference_images(backbone_name):
    classifier = create_encoder(backbone_name, classes=["first", "second"])
    model = fit_anomaly_model(classifier, create_parts(range(30)), is_reference=True)
    threshold = model.anomaly_detector.get_threshold(0.01)
    good_scores = extract_features(model, create_parts(range(30, 70))).read_anomaly_scores()
    defect_scores = extract_features(model, create_parts(range(70, 75), "stain")).read_anomaly_scores()
    assert np.mean(good_scores > threshold) <= 0.1
    assert (defect_scores > threshold).all()
    assert classifier.anomaly_detector is None


def test_fit_anomaly_model_runs_backbone_once_per_image(monkeypatch, embedded_image_counts):
    bytes_per_image = 4 * 24 * 3 * 64  # 24 patches in 3 layers of 64 channels.
    monkeypatch.setattr(anomaly_model, "MAX_TOKEN_BYTES", 8 * bytes_per_image)
    dataset = create_parts(range(20))
    model = fit_anomaly_model(create_encoder("test_vit"), dataset)
    features = extract_features(model, dataset)
    assert embedded_image_counts == [8, 12]
    assert len(model.anomaly_detector.held_out_scores) == 20
    expected = embed_dataset(model, features.decoded, "backbone")
    np.testing.assert_allclose(features.read_backbone_features(np.arange(20)), expected, atol=1e-3)


def test_stream_anomaly_maps_fills_feature_cache(embedded_image_counts):
    model = fit_anomaly_model(create_encoder("test_vit"), create_parts(range(2)))
    decoded = decode_dataset(model, create_parts([5, 6, 5]))
    embedded_image_counts.clear()
    [batch] = stream_anomaly_maps(model, decoded)
    np.testing.assert_allclose(extract_features(model, decoded).read_anomaly_scores(), batch.scores, atol=1e-4)
    assert batch.maps.shape == (3, 4, 6)
    assert embedded_image_counts == [3]


def test_fit_anomaly_model_rejects_single_image():
    with pytest.raises(TwinviewError, match="at least 2 images"):
        fit_anomaly_model(create_encoder("test_vit"), create_parts([0]))


def test_fit_anomaly_model_finds_20_pixel_defect_in_12_megapixel_image():
    images = list(np.random.default_rng(0).integers(180, 220, (4, 3000, 4000), np.uint8))
    images[3][2210:2230, 1300:1320] = 30
    dataset = load_dataset(images)
    model = fit_anomaly_model(create_encoder("test_vit"), dataset)
    assert model.spec.anomaly.tile_count == 12

    features = extract_features(model, dataset)
    scores = features.read_anomaly_scores()
    assert scores[3] > 2 * scores[:3].max()
    [batch] = stream_anomaly_maps(model, features.decoded.select_subset(np.array([3])))
    patch_size = 3000 / batch.maps.shape[1]
    peak_center = (np.array(np.unravel_index(batch.maps.argmax(), batch.maps.shape[1:])) + 0.5) * patch_size
    np.testing.assert_allclose(peak_center, (2220, 1310), atol=patch_size)
