import numpy as np
import pytest
import torch
from helpers.defects import adapt_with_detector, create_part, write_parts
from helpers.interruptions import interrupt_training
from helpers.processes import run_ranks

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.feature_cache import extract_features
from twinview.methods.invariance import InvarianceProbe
from twinview.models import pretrained
from twinview.training import profiling
from twinview.training.checkpointer import Checkpointer


@pytest.fixture(scope="module", autouse=True)
def skip_timing():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(profiling, "measure_seconds_per_image", lambda model, size: 0.01)
        yield


@pytest.fixture(scope="module")
def parts_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parts")
    write_parts(directory, is_labeled=True)
    return directory


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("adapted")


@pytest.fixture(scope="module")
def model(parts_directory, working_directory):
    return adapt_with_detector(parts_directory, working_directory)


def test_adapt_patches_scores_defects_highest(model, parts_directory):
    features = extract_features(twinview.load(model.provenance.run_directory), load_dataset(parts_directory))
    scores = features.read_anomaly_scores()
    is_defective = np.array(features.images.labels) == "defect"
    assert model.spec.input_shape == (64, 96)
    assert scores[is_defective].min() > model.anomaly_detector.get_threshold(0.01) > np.median(scores)


def test_adapt_patches_runs_backbone_once_per_image(parts_directory, tmp_path, monkeypatch, embedded_image_counts):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))
    adapt_with_detector(parts_directory, tmp_path)
    embeddings = twinview.embed(tmp_path / "run", parts_directory)["embeddings"]
    assert embedded_image_counts == [60]
    np.testing.assert_allclose(embeddings, twinview.load(tmp_path / "run").embed(parts_directory), atol=1e-2)


def test_adapt_patches_resumes_exactly(model, parts_directory, tmp_path):
    with pytest.MonkeyPatch.context() as monkeypatch, interrupt_training(step=1):
        monkeypatch.setattr(Checkpointer, "is_due", lambda checkpointer: True)
        adapt_with_detector(parts_directory, tmp_path)
    assert not (tmp_path / "run" / "model.safetensors").exists()
    resumed = adapt_with_detector(parts_directory, tmp_path)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_adapt_rejects_resume_with_other_patches_value(model, parts_directory, working_directory):
    with pytest.raises(TwinviewError, match="patches was true, is now false"):
        adapt_with_detector(parts_directory, working_directory, patches=False)


def test_adapt_patches_fits_same_detector_in_two_processes(model, parts_directory, working_directory, tmp_path):
    command = ["twinview", "adapt", parts_directory, "--out", tmp_path]
    command += ["--init", f"local-dir:{working_directory / 'backbone'}", "--image-size=78", "--patches", "--device=cpu"]
    run_ranks(*command)
    actual_scores = twinview.load(tmp_path).anomaly_detector.held_out_scores
    torch.testing.assert_close(actual_scores, model.anomaly_detector.held_out_scores, atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("similarity", "image_size", "expected_reason"),
    [(0.8, 112, "look alike"), (0.4, 112, "differ as a whole"), (0.8, 64, "smaller than")],
)
def test_adapt_decides_patches_from_data(tmp_path, monkeypatch, caplog, similarity, image_size, expected_reason):
    monkeypatch.setattr(pretrained, "DINOV2_SMALL", f"local-dir:{tmp_path / 'backbone'}")
    monkeypatch.setattr(InvarianceProbe, "mean_cosine_similarity", similarity)
    images = [create_part(seed, shape=(image_size, image_size))[0] for seed in range(6)]
    adapted = adapt_with_detector(images, tmp_path, patches=None)
    assert (adapted.anomaly_detector is not None) == (expected_reason == "look alike")
    assert expected_reason in caplog.text


@pytest.mark.parametrize("patches", [True, False])
def test_adapt_discards_detector_of_init(model, tmp_path, patches):
    images = [create_part(seed, shape=(96, 64))[0] for seed in range(6)]
    adapted = adapt_with_detector(images, tmp_path, init=model.provenance.run_directory, patches=patches)
    assert adapted.spec.input_shape == ((96, 64) if patches else (78, 78))


@pytest.mark.parametrize("options", [{"image_size": 32}, {"fit": "crop"}])
def test_load_rejects_other_preprocessing_for_anomaly_model(model, options):
    with pytest.raises(TwinviewError, match=f"{next(iter(options))}=.*96 x 64 px"):
        twinview.load(model.provenance.run_directory, **options)
