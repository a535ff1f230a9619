"""The literal keys and tensor names of the current format. Changing one needs a new format version and a migration."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers.encoders import create_encoder
from helpers.safetensors_files import read_safetensors
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image

import twinview
from twinview import TwinviewError
from twinview.checkpoint.serialization import save_encoder
from twinview.models.config import AnomalyConfig, DecisionThreshold

RUN_KEYS = """twinview_format kind request recipe reasons blueprint canvas images fingerprint device processes
    preparing_seconds steps training_seconds own_parts began_in_format"""
RECIPE_KEYS = """views crop_min fit interpolation flip turn tilt jitter color_strength hue grey blur cutout noise sobel
    one_branch reverse_order encoder width depth small_stem zero_init head_layers head_width head_dim head_bn loss
    temperature normalize margin negative_weight hard_share hard_count group_role optimizer lr lr_scaling momentum
    nesterov weight_decay schedule warmup_epochs warmup_share lr_floor lr_drops lr_drop_factor lr_per_epoch time epochs
    steps batch_size chunk_size image_size view_size growing_views orientations center_crop standardize init bank
    bank_momentum freeze refit_bn precision speedups sample seed method teacher_momentum queue_size predictor_width
    invariance_weight variance_weight covariance_weight redundancy_weight prototypes teacher_temperature local_views
    local_view_size local_crop_min local_crop_max"""
MANIFEST_KEYS = "source paths hashes skipped inherited root labels groups run_directory path_column annotations fps"
MODEL_CONFIG_KEYS = """architecture timm_arguments bands image_size center_crop interpolation mean std windows classes
    fit squashes adapted projection orientations familiar_axes anomaly decision_threshold task value_mapping"""
ARCHITECTURE_KEYS = "encoder width depth small_stem zero_init head_layers head_width head_dim head_bn"
WINDOW_KEYS = "low high no_data faintest"
TRAINER_STATE_KEYS = "step seconds plan scaler"
SCHEDULE_KEYS = "steps warmup per_epoch log_every peak revised_at revised_share"
PROVENANCE_TENSORS = """seen.labelled seen.unlabeled seen.groups seen.head_only seen.labels.hashes
    seen.labels.class_indices seen.labels.group_keys seen.labels.is_from_cluster seen.signatures.hashes
    seen.signatures.vectors seen.signatures.neighbor_distances seen.labels.distinct_labels"""
CLASSIFIER_TENSORS = """backbone.* adapter.centre adapter.basis adapter.rotation adapter.shares adapter.head.*
    head.weight head.bias familiarity.centre familiarity.spread familiarity.axes"""
ANOMALY_DETECTOR_TENSORS = """mean whitening distance_mean distance_std direction summary_mean summary_scale
    calibration_scores is_reference memory.center memory.projection memory.entries memory.distance_mean
    memory.distance_std"""
CHECKPOINT_TENSORS = """encoder.backbone.* encoder.head.* bank.vectors optimizer.encoder.backbone.*.momentum
    optimizer.encoder.head.*.momentum"""


def read_tensor_patterns(path):
    """Return the tensor names, with `*` in place of the layers of the backbone and of a projection head."""
    pattern = r"(backbone\.|head\.(?=\d)).*?(\.momentum)?$"
    return {re.sub(pattern, r"\1*\2", name) for name in read_safetensors(path)[0]}


def insert_unknown_key(document, location):
    for key in location:
        document = document[key]
    document["unexpected"] = 1


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run on 16-bit images with a memory bank, so that every optional key is present."""
    directory = tmp_path_factory.mktemp("windowed") / "run"
    images = [create_smooth_image(seed) * np.uint16(9) for seed in range(16)]
    twinview.pretrain(images, directory, **QUICK_SETTINGS | {"steps": 2, "bank": True, "optimizer": "lars"})
    return directory


@pytest.fixture
def run_copy(run_directory, tmp_path):
    return shutil.copytree(run_directory, tmp_path / "run")


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (["run.json"], RUN_KEYS),
        (["run.json", "recipe"], RECIPE_KEYS),
        (["run.json", "blueprint"], MODEL_CONFIG_KEYS),
        (["images.json"], MANIFEST_KEYS),
        (["model"], "twinview_format blueprint"),
        (["model", "blueprint"], MODEL_CONFIG_KEYS),
        (["model", "blueprint", "architecture"], ARCHITECTURE_KEYS),
        (["model", "blueprint", "windows", "16-bit"], WINDOW_KEYS),
        (["checkpoint"], "twinview_format blueprint position"),
        (["checkpoint", "position"], TRAINER_STATE_KEYS),
        (["checkpoint", "position", "plan"], SCHEDULE_KEYS),
    ],
    ids=lambda value: "/".join(value) if isinstance(value, list) else "",
)
def test_saved_document_has_current_format_keys(run_directory, location, expected):
    filename, *keys = location
    if filename.endswith(".json"):
        document = json.loads((run_directory / filename).read_text())
    else:
        metadata = read_safetensors(run_directory / f"{filename}.safetensors")[1]
        document = {key: json.loads(text) for key, text in metadata.items()}
    for key in keys:
        document = document[key]
    assert set(document) == set(expected.split())


def test_checkpoint_has_current_format_tensor_names(run_directory):
    assert read_tensor_patterns(run_directory / "checkpoint.safetensors") == set(CHECKPOINT_TENSORS.split())


def test_anomaly_detector_and_decision_threshold_have_current_format_names(tmp_path):
    threshold = DecisionThreshold("defect", 0.25, 0.95)
    model = create_encoder(
        anomaly=AnomalyConfig(32, 64, 1, 2), classes=["defect", "good"], decision_threshold=threshold
    )
    save_encoder(model, tmp_path / "saved.safetensors")
    tensors, metadata = read_safetensors(tmp_path / "saved.safetensors")
    config = json.loads(metadata["blueprint"])
    tiling = {"height": 32, "width": 64, "tile_rows": 1, "tile_columns": 2}
    assert config["anomaly"] == tiling | {"memory_size": 4096, "rank_decay": 0.5, "min_fitted_quantile": 0.3}
    assert config["decision_threshold"] == {"positive_class": "defect", "probability": 0.25, "target_recall": 0.95}
    expected_names = {f"anomaly_detector.{name}" for name in ANOMALY_DETECTOR_TENSORS.split()}
    assert {name for name in tensors if name.startswith("anomaly")} == expected_names
    assert twinview.load(tmp_path / "saved.safetensors").spec == model.spec


def test_adapted_classifier_has_current_format_tensor_names(pretrained_run_directory, labeled_directory, tmp_path):
    twinview.adapt(labeled_directory, tmp_path / "adapted", init=pretrained_run_directory)
    twinview.finetune(tmp_path / "adapted", labeled_directory, tmp_path / "classifier")
    expected = {*CLASSIFIER_TENSORS.split(), *PROVENANCE_TENSORS.split()}
    assert read_tensor_patterns(tmp_path / "classifier" / "model.safetensors") == expected


@pytest.mark.parametrize(
    "location",
    [[], ["recipe"], ["blueprint"], ["blueprint", "architecture"], ["blueprint", "windows", "16-bit"]],
    ids="/".join,
)
def test_load_rejects_unknown_key_in_run_metadata(run_copy, location):
    document = json.loads((run_copy / "run.json").read_text())
    insert_unknown_key(document, location)
    (run_copy / "run.json").write_text(json.dumps(document))
    with pytest.raises(TwinviewError, match=f"unknown key '{'.'.join([*location, 'unexpected'])}'"):
        twinview.load(run_copy)


def test_load_rejects_unknown_key_in_manifest(run_copy):
    (run_copy / "model.safetensors").unlink()  # An unfinished run takes its provenance from the manifest.
    document = json.loads((run_copy / "images.json").read_text())
    (run_copy / "images.json").write_text(json.dumps(document | {"unexpected": 1}))
    with pytest.raises(TwinviewError, match="unknown key 'unexpected'"):
        twinview.load(run_copy)


@pytest.mark.parametrize("location", [[], ["architecture"], ["windows", "16-bit"]], ids="/".join)
def test_load_rejects_unknown_key_in_model_config(run_copy, location):
    tensors, metadata = read_safetensors(run_copy / "model.safetensors")
    document = json.loads(metadata["blueprint"])
    insert_unknown_key(document, location)
    path = run_copy.parent / "edited.safetensors"
    safetensors.torch.save_file(tensors, path, metadata | {"blueprint": json.dumps(document)})
    with pytest.raises(TwinviewError, match=r"unknown key 'blueprint\..*unexpected'"):
        twinview.load(path)


@pytest.mark.parametrize(
    ("filename", "name"),
    [
        ("model.safetensors", "unexpected"),
        ("model.safetensors", "backbone.unexpected"),
        ("model.safetensors", "seen.unexpected"),
        ("checkpoint.safetensors", "unexpected"),
        ("checkpoint.safetensors", "encoder.unexpected"),
    ],
)
def test_load_rejects_unknown_tensor(run_directory, run_copy, filename, name):
    (run_copy / "model.safetensors").unlink()
    tensors, metadata = read_safetensors(run_directory / filename)
    safetensors.torch.save_file(tensors | {name: torch.zeros(1)}, run_copy / filename, metadata)
    with pytest.raises(TwinviewError, match="unexpected"):
        twinview.load(run_copy)


@pytest.mark.parametrize("location", [[], ["plan"]], ids="/".join)
def test_load_rejects_unknown_key_in_trainer_state(run_copy, location):
    (run_copy / "model.safetensors").unlink()
    tensors, metadata = read_safetensors(run_copy / "checkpoint.safetensors")
    document = json.loads(metadata["position"])
    insert_unknown_key(document, location)
    metadata["position"] = json.dumps(document)
    safetensors.torch.save_file(tensors, run_copy / "checkpoint.safetensors", metadata)
    with pytest.raises(TwinviewError, match=r"unknown key 'position\..*unexpected'"):
        twinview.load(run_copy)


def test_load_reports_invalid_value_under_its_saved_key(run_copy):
    document = json.loads((run_copy / "run.json").read_text())
    document["blueprint"]["windows"]["16-bit"]["faintest"] = "text"
    (run_copy / "run.json").write_text(json.dumps(document))
    with pytest.raises(TwinviewError, match=r"corrupt at 'blueprint\.windows\.16-bit\.faintest'"):
        twinview.load(run_copy)
