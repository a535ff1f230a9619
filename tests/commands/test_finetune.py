import json
import shutil

import numpy as np
import pytest
import torch
from helpers.interruptions import SimulatedInterruption
from helpers.label_projects import read_estimate
from helpers.synthetic_data import CLASS_NAMES, create_smooth_image, write_class_directories, write_smooth_images

import twinview
from twinview import TwinviewError
from twinview.checkpoint.loading import load_initial_model
from twinview.checkpoint.run_directory import RunDirectory
from twinview.cli import main
from twinview.config.presets import FINETUNING_PRESETS
from twinview.methods.finetuning.method import FinetuningMethod

SOLID_COLOR_IMAGES = [np.full((24, 24, 3), color, np.uint8) for color in ((255, 0, 255), (0, 255, 0))]


def read_scores(run_directory):
    return json.loads((run_directory / "scores.json").read_text())


def has_same_backbone(first_model, second_model):
    second_state = second_model.backbone.state_dict()
    return all(
        torch.equal(tensor.cpu(), second_state[name].cpu())
        for name, tensor in first_model.backbone.state_dict().items()
    )


@pytest.mark.parametrize("preset", FINETUNING_PRESETS)
def test_finetune_preset_freezes_the_backbone_only_for_linear_probes(
    pretrained_run_directory, labeled_directory, tmp_path, preset
):
    settings = {"preset": preset, "labels": "50%", "steps": 3, "device": "cpu"}
    if preset == "simclr-transfer":
        settings |= {"lr": 0.01, "weight_decay": 0}  # This skips the grid search.
    classifier = twinview.finetune(pretrained_run_directory, labeled_directory, tmp_path, **settings)
    assert has_same_backbone(classifier, twinview.load(pretrained_run_directory)) == preset.endswith("linear")
    assert classifier.head.weight.any()
    assert RunDirectory(tmp_path).read_metadata().image_count == 30


def test_finetune_keeps_the_frozen_probe_with_few_labels(pretrained_run_directory, labeled_directory, tmp_path):
    classifier = twinview.finetune(pretrained_run_directory, labeled_directory, tmp_path, labels=2)
    scores = read_scores(tmp_path)
    assert scores["top1"] == scores["frozen_probe_top1"]
    assert RunDirectory(tmp_path).read_metadata().total_steps == 0
    assert has_same_backbone(classifier, twinview.load(pretrained_run_directory))


def test_finetune_starts_from_the_probe(pretrained_run_directory, labeled_directory, tmp_path):
    twinview.finetune(pretrained_run_directory, labeled_directory, tmp_path, labels=5, steps=10)
    scores = read_scores(tmp_path)
    assert scores["labels"] == 15
    assert scores["frozen_probe_top1"] > 64
    assert scores["top1"] >= scores["frozen_probe_top1"] - 4


def test_finetune_scratch_starts_from_random_weights(pretrained_run_directory, labeled_directory, tmp_path):
    classifier = twinview.finetune(
        pretrained_run_directory, labeled_directory, tmp_path, labels=5, steps=2, scratch=True
    )
    initial_filters = load_initial_model(classifier).backbone.blocks[0][0].conv.weight
    assert not torch.equal(initial_filters, twinview.load(pretrained_run_directory).backbone.blocks[0][0].conv.weight)


def test_finetune_resumed_run_writes_the_same_estimate(
    pretrained_run_directory, labeled_directory, tmp_path, monkeypatch
):
    def finetune_into(name):
        data_directory = labeled_directory / "train"
        twinview.finetune(pretrained_run_directory, data_directory, tmp_path / name, steps=2, device="cpu")
        return read_estimate(tmp_path / name)

    def raise_interrupt(method, session):
        raise SimulatedInterruption

    expected = finetune_into("reference")
    with monkeypatch.context() as patch, pytest.raises(SimulatedInterruption):
        patch.setattr(FinetuningMethod, "on_train_end", raise_interrupt)
        finetune_into("resumed")
    assert RunDirectory(tmp_path / "resumed").read_existing_metadata()
    assert finetune_into("resumed") == expected


def test_finetune_excludes_test_images_from_the_unlabeled_pool(pretrained_run_directory, labeled_directory, tmp_path):
    pool_directory = tmp_path / "pool"
    shutil.copytree(labeled_directory / "test", pool_directory / "duplicates")
    write_class_directories(pool_directory / "new", 5, seed=4)
    twinview.finetune(pretrained_run_directory, labeled_directory, tmp_path / "run", unlabeled=pool_directory, labels=3)
    assert read_estimate(tmp_path / "run")["unlabeled"] == 15


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"scratch": True, "unlabeled": "pool"}, "scratch=True trains on labeled images only. Remove `unlabeled`"),
        ({"preset": "simclr-semi", "unlabeled": "pool"}, "preset='simclr-semi' trains on labeled images only"),
        ({"init": "other"}, "init='other' cannot be used"),
    ],
)
def test_finetune_rejects_conflicting_arguments(
    pretrained_run_directory, labeled_directory, tmp_path, arguments, expected_message
):
    with pytest.raises(TwinviewError, match=expected_message):
        twinview.finetune(pretrained_run_directory, labeled_directory, tmp_path, **arguments)


@pytest.fixture(scope="module", params=[None, 4], ids=["probe", "tuned"])
def classifier_directory(request, pretrained_run_directory, labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    twinview.finetune(pretrained_run_directory, labeled_directory / "train", directory, steps=request.param)
    return directory


def test_finetune_writes_an_estimate_without_a_test_split(classifier_directory):
    assert read_estimate(classifier_directory)["held_out_labels"] == 60


def test_classifier_flags_out_of_distribution_images(classifier_directory):
    assert all(twinview.predict(classifier_directory, SOLID_COLOR_IMAGES)["unfamiliar"])


def test_classifier_accepts_in_distribution_images(classifier_directory, labeled_directory):
    assert np.mean(twinview.predict(classifier_directory, labeled_directory / "test")["unfamiliar"]) <= 0.1


def test_classifier_has_no_ood_flags_at_another_image_size(classifier_directory):
    assert set(twinview.predict(classifier_directory, SOLID_COLOR_IMAGES, image_size=24)["unfamiliar"]) == {None}


def test_classifier_forward_returns_the_logits_of_predict(classifier_directory):
    classifier = twinview.load(classifier_directory)
    image = create_smooth_image(0, 16, 16)
    with torch.no_grad():
        logits = classifier(torch.tensor(image).permute(2, 0, 1)[None] / 255)
    np.testing.assert_allclose(logits.softmax(1), twinview.predict(classifier, image)["probabilities"], atol=1e-4)
    assert classifier.classes == sorted(CLASS_NAMES)


def test_classifier_embed_returns_features(classifier_directory):
    classifier = twinview.load(classifier_directory)
    assert classifier.embed(create_smooth_image(0, 16, 16)).shape == (1, classifier.embedding_dim)


def test_finetune_cli_prints_the_estimate(pretrained_run_directory, labeled_directory, tmp_path, capsys):
    main(["finetune", str(pretrained_run_directory), str(labeled_directory / "train"), "--out", str(tmp_path)])
    assert "Estimated accuracy" in capsys.readouterr().out


def test_finetune_cli_does_not_recommend_a_classifier_at_chance(pretrained_run_directory, tmp_path, capsys):
    data_directory = tmp_path / "data"
    write_smooth_images(data_directory / "good", 24)
    write_smooth_images(data_directory / "bad", 6, first_seed=100)
    main(["finetune", str(pretrained_run_directory), str(data_directory), "--out", str(tmp_path / "run")])
    main(["predict", str(tmp_path / "run"), str(data_directory), "--out", str(tmp_path / "predictions.csv")])
    output = capsys.readouterr().out
    assert output.startswith("Estimated balanced accuracy")
    assert "50%" in output
    assert "better than chance" in output
    assert "twinview predict" not in output
    assert "twinview export" not in output
